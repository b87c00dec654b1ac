"""Peak memory of `predict` with a PredictionWriter, at 100,000 and 1,000,000 rows. Linux only."""

import multiprocessing
import os
import re
import socket
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from structlit import Engine, TaskModule
from structlit.callbacks import PredictionWriter

SIZES = (100_000, 1_000_000)
CASES = [("jsonl", 1, False), ("csv", 1, False), ("json", 2, False), ("jsonl", 1, True)]
"""The format, the processes, and `return_predictions`."""


class Samples(Dataset):
    """Made as they are asked for, so that the data takes no memory."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitems__(self, indices):
        return torch.tensor(indices)


class Scorer(TaskModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 10)

    def forward(self, ids):
        score, label = self.net(ids.sin()[:, None]).softmax(1).max(1)
        return {"id": ids, "name": [f"sample-{i}" for i in ids.tolist()], "label": label, "score": score}


def one_rank(environment, path, count, keep, peaks):
    os.environ.update(environment)
    torch.set_num_threads(1)
    loader = DataLoader(Samples(count), batch_size=256, collate_fn=lambda batch: batch)
    engine = Engine(gpus=0, enable_progress_bar=False, callbacks=PredictionWriter(path))
    engine.predict(Scorer(), loader, return_predictions=keep)
    peaks.put(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)


def peak(form, ranks, keep, count):
    """The largest resident set of any process, in MiB. Each is forked afresh, and so has a peak of its own."""
    context = multiprocessing.get_context("fork")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": ranks}
    with tempfile.TemporaryDirectory() as folder:
        path, peaks, processes = Path(folder) / f"rows.{form}", context.SimpleQueue(), []
        for rank in range(ranks):
            place = job | {"LOCAL_WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            environment = {name: str(value) for name, value in place.items()}
            processes.append(context.Process(target=one_rank, args=(environment, path, count, keep, peaks)))
            processes[-1].start()
        for process in processes:
            process.join()
            assert process.exitcode == 0
        with path.open("rb") as file:
            assert sum(b"sample-" in line for line in file) == count
        return max(peaks.get() for _ in processes)


def main():
    print("\n### Peak memory of prediction\n")
    print("| file | processes | `return_predictions` | 100,000 rows | 1,000,000 rows | ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    for form, ranks, keep in CASES:
        few, many = (peak(form, ranks, keep, count) for count in SIZES)
        print(f"| .{form} | {ranks} | {keep} | {few:.0f} MiB | {many:.0f} MiB | {many / few:.2f} |", flush=True)


if __name__ == "__main__":
    main()
