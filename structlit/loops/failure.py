"""Running the hooks that end a call, without letting their errors hide the first one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from structlit.errors import warn
from structlit.run.hooks import Hook
from structlit.run.run import Run


@contextmanager
def finishing(run: Run, ending: Callable[[], Hook]) -> Iterator[None]:
    """Run the `ending` hooks after the block. If it has raised, their own errors become warnings beside that one."""
    try:
        yield
    except BaseException as error:
        fail(run, error)
        guarded(ending())
        raise
    hooks = ending()
    for index, hook in enumerate(hooks):
        try:
            hook()
        except BaseException as error:
            fail(run, error)
            guarded(hooks[index + 1 :])
            raise


def fail(run: Run, error: BaseException) -> None:
    """Announce the call's first exception: to the other ranks, and then to the hooks."""
    if run.failure is None:
        run.failure = error
        run.world.on_fault(error)
        of_data = () if run.datamodule is None else (run.datamodule.on_exception,)
        guarded(run.hooks.of(run.callbacks, "on_exception") + of_data, error)


def guarded(hook: Hook, *args: Any) -> None:
    for function in hook:
        try:
            function(*args)
        except Exception as error:
            name = getattr(getattr(function, "func", function), "__qualname__", "A hook")
            mention(name, error)


def mention(who: str, error: Exception) -> None:
    """Tell of an exception that must not take the place of an earlier one, even where warnings are errors."""
    text = f"{who} raised {type(error).__name__}: {error}, while an earlier exception was being handled."
    try:
        warn(text)
    except Warning:
        print(text, file=sys.stderr)
