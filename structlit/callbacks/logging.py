"""`self.log` in a callback."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from structlit.task import TaskModule

# Not an attribute of the callback, which would then carry the module wherever it is copied or pickled.
_MODULES: WeakValueDictionary[int, TaskModule] = WeakValueDictionary()


def attach(callbacks: Iterable[object], module: TaskModule) -> None:
    _MODULES.update({id(callback): module for callback in callbacks})


class Logging:
    def log(self, *args: Any, **kwargs: Any) -> None:
        """The same as `pl_module.log`."""
        if (module := _MODULES.get(id(self))) is not None:
            module.log(*args, **kwargs)

    def log_dict(self, *args: Any, **kwargs: Any) -> None:
        """The same as `pl_module.log_dict`."""
        if (module := _MODULES.get(id(self))) is not None:
            module.log_dict(*args, **kwargs)
