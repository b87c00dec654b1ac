"""What the launcher needs to know about a call."""

from abc import ABC, abstractmethod
from typing import Any

from structlit.distributed import World
from structlit.settings import Settings


class Job(ABC):
    """A call, in a form that can be sent to other processes."""

    settings: Settings
    stage: str

    @abstractmethod
    def execute(self, world: World, hand_back: bool = False) -> Any:
        """Run as one rank. With `hand_back`, the result and the changed objects go to another process."""

    @abstractmethod
    def parts(self) -> dict[str, Any]:
        """The user's objects by name."""

    @abstractmethod
    def shared(self) -> list[Any]:
        """The objects that stay the caller's own when a reply refers to them."""

    @abstractmethod
    def changed(self) -> list[Any]:
        """Those of them whose attributes are copied back."""
