"""Real processes that start in a fraction of a second, because they fork from a server that has imported torch."""

import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import cloudpickle

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
# The server ignores this process's sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))


class Child:
    """Runs `function()` in a process of its own, in its own process group, with extra environment variables."""

    def __init__(self, function, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name)
        (self._path / "function").write_bytes(cloudpickle.dumps(function))
        self.process = _context.Process(target=_main, args=(self._path, {**os.environ, **(env or {})}))
        self.process.start()
        self.pid = self.process.pid

    def wait(self, timeout=200):
        """The exit status; minus the signal's number if one killed it."""
        self.process.join(timeout)
        if self.process.exitcode is None:
            self.kill()
            raise TimeoutError(f"The process still ran after {timeout} s. Its output:\n{self.output}")
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()

    @property
    def output(self):
        """Its stdout and stderr so far."""
        file = self._path / "output"
        return file.read_text() if file.exists() else ""

    def result(self, timeout=200):
        """What the function returned. What it raised is raised here."""
        code = self.wait(timeout)
        if not (self._path / "result").exists():
            raise AssertionError(f"The process ended with status {code}. Its output:\n{self.output}")
        value, trace = cloudpickle.loads((self._path / "result").read_bytes())
        if trace:
            raise value from Exception(f"{trace}\nIts output:\n{self.output}")
        return value


def _main(path, env):
    import torch

    from structlit import seed_everything

    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(env)
    with open(path / "output", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    seed_everything(0)
    try:
        value = cloudpickle.loads((path / "function").read_bytes())()
    except Exception as error:
        (path / "result").write_bytes(cloudpickle.dumps((error, traceback.format_exc())))
        os._exit(1)
    (path / "result").write_bytes(cloudpickle.dumps((value, None)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(count, function, per_node=None):
    """Start `function()` on `count` ranks, with the variables that torchrun would give them."""
    per_node, port = per_node or count, free_port()
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    places = [{"RANK": r, "LOCAL_RANK": r % per_node, "GROUP_RANK": r // per_node} for r in range(count)]
    return [Child(function, {name: str(value) for name, value in (shared | place).items()}) for place in places]


def on_ranks(count, function, per_node=None, timeout=200):
    """Each rank's result of `function()`, or the exception of the first to fail. One rank is a plain process."""
    children = start_ranks(count, function, per_node) if count > 1 else [Child(function)]
    waiting, deadline = {child.process.sentinel: child for child in children}, time.monotonic() + timeout
    try:
        while waiting:
            ended = multiprocessing.connection.wait(list(waiting), max(deadline - time.monotonic(), 0))
            if not ended:
                raise TimeoutError("The ranks hang. Their output:\n" + "\n".join(child.output for child in children))
            done = [waiting.pop(sentinel) for sentinel in ended]
            if any(child.wait() for child in done):
                _raise_first_failure(children)
        return [child.result() for child in children]
    finally:
        for child in children:
            child.kill()


def _raise_first_failure(children):
    deadline = time.monotonic() + 3
    for child in children:
        child.process.join(max(deadline - time.monotonic(), 0))
    failed = [child for child in children if child.process.exitcode]
    # A survivor's broken connection says less than the exception that caused it.
    errors = []
    for child in failed:
        try:
            child.result()
        except Exception as error:
            errors.append(error)
    raise min(errors, key=lambda error: isinstance(error, AssertionError) or "Connection" in str(error))
