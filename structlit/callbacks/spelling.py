"""Reporting methods that look like hooks and would never run."""

import inspect
from types import CodeType

from structlit.callbacks.hooks import base_of
from structlit.errors import ConfigurationError, nearest, warn
from structlit.task import TaskModule
from structlit.task.binding import STEPS
from structlit.utils.renamed import HOOKS


def check_hook_names(owner: object) -> None:
    base = base_of(owner)
    known = {name for name in dir(base) if not name.startswith("_")} | set(STEPS if base is TaskModule else ())
    hooks = [n for n in known if n.startswith(("on_", "configure_")) or n.endswith(("_step", "_dataloader"))]
    classes = [kind for kind in type(owner).__mro__ if kind not in base.__mro__]
    methods = {name: item for kind in classes for name, item in vars(kind).items() if inspect.isfunction(item)}
    # A method that another one names is a helper, whatever it is called. This only ever spares a complaint.
    used = {name for own, method in methods.items() for name in _names_in(method.__code__) if name != own}
    if "backward" in methods:
        # Lightning's hook takes the loss. Any other is the user's own, such as a flow's inverse.
        is_hook = base is TaskModule and "loss" in inspect.signature(methods["backward"]).parameters
        used = used - {"backward"} if is_hook else used | {"backward"}
    for name in methods.keys() - known - used:
        where = f"{type(owner).__name__}.{name}"
        if name in HOOKS:
            raise ConfigurationError(f"{where} is not a hook here, so it would never run. Use {HOOKS[name]}.")
        close = nearest(name, [*hooks, "prepare_data", "teardown"], 0.6 if name.startswith("on_") else 0.8)
        if close and not name.startswith("_") and (name.startswith("on_") or close not in methods):
            warn(f"{where} is not a hook, so it will never be called. Did you mean {close!r}?")


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
