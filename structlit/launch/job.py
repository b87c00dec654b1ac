"""What the launcher needs to know about a call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from structlit.distributed import World
from structlit.settings import Settings

Result = TypeVar("Result")


class Job(ABC, Generic[Result]):
    """A call, in a form that can be sent to other processes."""

    settings: Settings
    stage: str

    @abstractmethod
    def execute(self, world: World, hand_back: bool = False) -> Result:
        """Run as one rank. With `hand_back`, the result and the changed objects go to another process."""

    @abstractmethod
    def parts(self) -> Mapping[str, object]:
        """The user's objects by name."""

    @abstractmethod
    def shared(self) -> Sequence[object]:
        """The objects that stay the caller's own when a reply refers to them."""

    @abstractmethod
    def changed(self) -> Sequence[object]:
        """Those of them whose attributes are copied back."""
