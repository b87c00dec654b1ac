"""Samplers and streams with the habits that make resuming hard."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, Sampler, get_worker_info

from tests.support.tasks import Augmented


class OwnGenerator(Sampler):
    """Shuffles with a generator of its own, which moves on with each pass."""

    def __init__(self, count):
        self.count, self.generator = count, np.random.default_rng(5)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(self.generator.permutation(self.count).tolist())


class Buckets(Sampler):
    """Batches of varying size, drawn lazily from the global generator, with no length."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        left = random.sample(range(self.count), self.count)
        while left:
            size = random.randint(1, 6)
            yield left[:size]
            left = left[size:]


class Shuffled(IterableDataset):
    """A stream in an order from the global generator. Each worker reads its own part."""

    def __init__(self, count):
        self.samples = Augmented(count)

    def __iter__(self):
        info = get_worker_info()
        mine = list(range(info.id, len(self.samples), info.num_workers) if info else range(len(self.samples)))
        while mine:
            yield self.samples[mine.pop(int(torch.randint(len(mine), ())))]


class Stateful(IterableDataset):
    """A stream that knows its position, and rotates its order with each pass."""

    def __init__(self, count):
        self.samples, self.position, self.passes = Augmented(count), 0, 0

    def __iter__(self):
        while self.position < len(self.samples):
            self.position += 1
            yield self.samples[(self.position + self.passes) % len(self.samples)]
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], state["passes"]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)
