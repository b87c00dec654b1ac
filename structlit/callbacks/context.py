"""What the built-in callbacks may see of a call, beyond the trainer's attributes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from structlit.callbacks.hooks import Hooks
from structlit.data.opened import Feeds
from structlit.distributed import World
from structlit.launch.stop import StopConsensus
from structlit.metrics.tracker import MetricTracker
from structlit.optim.optimizers import Optimizers
from structlit.progress import Progress
from structlit.protocol import Trainer
from structlit.settings import Settings
from structlit.storage import Location
from structlit.strategies.driver import StrategyDriver
from structlit.task.modes import Modes
from structlit.task.phase import Phase


@dataclass(frozen=True, eq=False)
class CallbackContext:
    settings: Settings
    world: World
    run_dir: Location | None
    hooks: Hooks
    phase: Phase
    progress: Progress
    modes: Modes
    stop: StopConsensus
    strategy: StrategyDriver
    feeds: Feeds
    optimizers: Optimizers
    metrics: MetricTracker
    note: Callable[[str], None]
    """Tells the user something, on the display and in the rank's log."""


_CONTEXTS: dict[Trainer, CallbackContext] = {}


def context_of(trainer: Trainer) -> CallbackContext:
    return _CONTEXTS[trainer]


@contextmanager
def providing(trainer: Trainer, context: CallbackContext) -> Iterator[None]:
    _CONTEXTS[trainer] = context
    try:
        yield
    finally:
        del _CONTEXTS[trainer]
