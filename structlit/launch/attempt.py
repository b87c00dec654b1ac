"""One attempt at a call, as one node's supervisor sees it: from starting the workers until none is left."""

import math
import signal
import time
from dataclasses import replace

import torch.distributed as dist

from structlit.launch import faults
from structlit.launch.faults import GRACE, Fault
from structlit.launch.hangs import StallTimer
from structlit.launch.launchers import Launch
from structlit.launch.output import OutputForwarder
from structlit.launch.signals import STOP_SIGNALS, StopSignals
from structlit.launch.store import REJOIN_TIMEOUT, STARTUP_TIMEOUT, format_ranges, store_barrier, wait_limit
from structlit.launch.worker import CallSpec
from structlit.launch.worker_group import WorkerGroup


class Attempt:
    def __init__(
        self,
        store: dist.Store,
        ranks: list[Launch],
        output: OutputForwarder,
        signals: StopSignals,
        timeout: float | None,
    ):
        self._store, self._ranks, self._output, self._signals, self._timeout = store, ranks, output, signals, timeout
        self._size, self._node, self._nodes = ranks[0].size, ranks[0].node_rank or 0, ranks[0].nodes or 1
        self._workers = WorkerGroup(output)
        self._forwarded = False

    def run(self, spec: CallSpec, prefix: str) -> Fault | None:
        """Returns the fault that ended it, on which all nodes agree, or None if it has succeeded."""
        try:
            with self._workers.forwarding_suspend():
                for launch in self._ranks:
                    self._workers.start(launch, spec, prefix)
                fault = self._watch()
                self._await_exit(fault)
        except BaseException as error:
            summary = f"The launcher of node {self._node} was ended by {type(error).__name__}: {error}"
            faults.publish(self._store, Fault("death", summary, final=True, signal=self._signals.received))
            raise
        finally:
            self._workers.kill()
        deadline = time.monotonic() + 1
        while self._output.poll(0) and time.monotonic() < deadline:
            pass
        return fault and self._agree_on_fault()

    def _poll_workers(self) -> None:
        self._output.poll(0.02)
        if self._signals.received and not self._forwarded:
            # The ranks' stop vote takes it to the other nodes. The key keeps those from restarting.
            self._forwarded = True
            self._store.set("signal", str(self._signals.received))
            self._workers.send_signal(self._signals.received)
        for rank, code in self._workers.reap().items():
            if not self._store.check([f"accounted for/{rank}"]):
                faults.publish(self._store, Fault.of_exit(rank, code))

    def _watch(self) -> Fault | None:
        store, stall, ask_at = self._store, StallTimer(), 0.0
        while True:
            self._poll_workers()
            if time.monotonic() < ask_at and self._workers:
                continue
            ask_at = time.monotonic() + min(0.02 * self._nodes, 0.5)
            if store.add("done", 0) == self._size:
                return None
            if fault := faults.published(store):
                return fault
            # The ranks find a hang themselves, unless not one of them can run its watchdog.
            beats = store.add("pulse", 0)
            if (quiet := stall.update(beats)) > wait_limit(
                self._timeout, 0 if store.check(["begun"]) else STARTUP_TIMEOUT
            ) + 20:
                summary = f"No progress for {quiet:.0f} s, and no rank answers. Their stacks are on standard error."
                faults.publish(store, Fault("hang", summary, silent=tuple(range(self._size))))

    def _await_exit(self, fault: Fault | None) -> None:
        if fault is None:
            seconds = wait_limit(self._timeout, REJOIN_TIMEOUT)  # For exit handlers, such as a logger's last upload.
        else:
            self._workers.send_signal(signal.SIGUSR2, tuple(fault.silent))
            # Alone, a rank that has raised keeps nobody waiting, and saves its last step.
            seconds = math.inf if self._size == 1 and fault.kind == "error" else GRACE
        deadline = time.monotonic() + seconds
        while self._workers and time.monotonic() < deadline:
            self._poll_workers()

    def _agree_on_fault(self) -> Fault:
        fault = faults.published(self._store)
        assert fault is not None
        # Also so that no restart begins while an old worker may still be writing.
        seconds = 3.0 if fault.kind == "echo" else 0.0 if fault.final else 2 * GRACE
        gone = store_barrier(self._store, "ended", self._node, self._nodes, seconds)
        fault = faults.published(self._store) or fault
        if gone and fault.kind == "echo":
            fault = Fault("death", f"The launcher and ranks of {format_ranges('node', gone)} have gone.", final=True)
        stopping = int(self._store.get("signal")) if self._store.check(["signal"]) else 0
        # A rank that a signal has ended is a stop if the job was asked to stop, and otherwise a death.
        # An interpreter that is interrupted while it starts exits with status 1.
        early = fault.kind == "death" and not self._store.check(["begun"])
        stopped = stopping if fault.signal in STOP_SIGNALS or early else 0
        fault = replace(fault, final=fault.final or bool(gone or stopping), signal=stopped)
        return Fault.from_json(self._store.compare_set("verdict", "", fault.to_json()))
