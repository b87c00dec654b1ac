"""BatchNorm over all ranks, against torch's own over the joint batch."""

import itertools
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from structlit.distributed import World
from structlit.strategies.batchnorm import SyncedBatchNorm
from tests.strategies.jobs import Scenarios, Tower, assert_follows, rank, ranks
from tests.support.tasks import engine, loader, weights

scenario = Scenarios()


class Summed(nn.SyncBatchNorm):
    """Like the subclasses in vision libraries, it syncs in a forward of its own. It only centres."""

    def forward(self, x):
        sums = torch.cat([x.sum(0), x.new_tensor([len(x)])])
        if dist.is_initialized():
            sums = torch.distributed.nn.all_reduce(sums)
        return x - sums[:-1] / sums[-1]


class Holds(Tower):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.unsynced = kind, nn.BatchNorm1d(6, affine=False)

    def configure_model(self):
        self.blocks.insert(1, self.kind(7, affine=self.kind is not Summed))

    def training_step(self, batch, batch_idx):
        self.unsynced(batch[0])
        return self.loss(batch)


def trained(kind, strategy="auto"):
    """With batches of 4, the last of 20 samples leave rank 1 with none."""
    module = Holds(kind)
    engine(strategy=strategy, max_epochs=2, precision="64-true").fit(module, loader(20, 8 // ranks()))
    batches = int(module.unsynced.num_batches_tracked)
    return {name: value for name, value in weights(module).items() if "unsynced" not in name}, batches


@scenario
def held(strategy):
    import torch.distributed.nn  # noqa: F401

    return trained(nn.SyncBatchNorm, strategy), trained(Summed, strategy)


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_a_models_own_sync_batchnorm_needs_no_flag_when_a_rank_has_no_batch(strategy):
    for results, kind in zip(
        zip(*scenario.results(held, 2, strategy), strict=True), (nn.BatchNorm1d, Summed), strict=True
    ):
        assert_follows([each for each, _ in results], trained(kind)[0], 1e-9)
        assert results[0][1] == 6


def synced(layer, every_layer=True):
    world = World(torch.device("cpu"), rank(), ranks())
    return SyncedBatchNorm(world, layer, every_layer).applied()


def penalised(layer, x, aim):
    """The output and all gradients of a loss that holds a gradient itself."""
    x = x.clone().requires_grad_()
    y = layer(x)
    (slope,) = torch.autograd.grad((y.sin() * aim).sum(), x, create_graph=True)
    (slope.square().sum() + (y * aim).sum()).backward()
    return y.detach(), x.grad, [parameter.grad for parameter in layer.parameters()], list(layer.buffers())


CASES = list(itertools.product([(), (3,), (2, 2)], [(5, 2, 1), (4, 0, 4)], [False, True]))


def case(tail, sizes, affine):
    generator = torch.Generator().manual_seed(len(tail))
    x, aim, values = (torch.randn(sum(sizes), 4, *tail, generator=generator, dtype=torch.float64) for _ in range(3))
    layer = (nn.BatchNorm2d if len(tail) == 2 else nn.BatchNorm1d)(4, affine=affine).double()
    for parameter, value in zip(layer.parameters(), values.reshape(-1, 4), strict=False):
        parameter.data = value.clone()
    return layer, 1000 + x, aim


layers = Scenarios()


@layers
def second_order():
    dist.init_process_group("gloo")
    results = []
    for tail, sizes, affine in CASES:
        layer, x, aim = case(tail, sizes, affine)
        with synced(layer):
            results.append(penalised(layer, x.split(sizes)[rank()], aim.split(sizes)[rank()]))
    return results


def test_outputs_statistics_and_second_derivatives_are_those_of_the_joint_batch():
    for arguments, *shares in zip(CASES, *layers.results(second_order, 3), strict=True):
        ys, for_x, for_parameters, buffers = zip(*shares, strict=True)
        joined = torch.cat(ys), torch.cat(for_x), list(map(sum, zip(*for_parameters, strict=True))), buffers[-1]
        torch.testing.assert_close(joined, penalised(*case(*arguments)), rtol=1e-7, atol=1e-8)


def cost(layer):
    """The bytes that a pass in bfloat16 keeps for backward, and its collectives each way."""
    x, kept = torch.randn(64, 4, 16, dtype=torch.bfloat16, requires_grad=True), {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with patch("torch.distributed.all_reduce", wraps=dist.all_reduce) as reduce:
        with patch("torch.distributed.all_gather", wraps=dist.all_gather) as gather:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                y = layer(x)
            forward = reduce.call_count + gather.call_count
            y.sum().backward()
        return sum(kept.values()), y.dtype, forward, reduce.call_count + gather.call_count - forward


@layers
def costs():
    with synced(layer := nn.BatchNorm1d(4)):
        return cost(layer)


def test_it_keeps_no_more_than_plain_batchnorm_and_makes_one_collective_each_way():
    plain = cost(nn.BatchNorm1d(4))[0]
    for kept, *rest in layers.results(costs, 3):
        assert kept <= plain and rest == [torch.bfloat16, 1, 1]


@layers
def grouped():
    groups = dist.new_group([0, 1]), dist.new_group([2])
    with synced(layer := nn.SyncBatchNorm(1, momentum=1.0, process_group=groups[rank() // 2]), every_layer=False):
        layer(torch.full((2, 1), float(rank()), requires_grad=True)).sum().backward()
    return layer.running_mean.item()


def test_a_layer_with_a_process_group_is_synced_within_it():
    assert layers.results(grouped, 3) == [0.5, 0.5, 2.0]
