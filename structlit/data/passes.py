"""Loaders that are one of several, and so may be read any number of times in an epoch."""

import copy
from typing import Any

from structlit.data.feed import Feed, FeedContext, Window
from structlit.errors import ConfigurationError, warn


class Passes:
    """Reads a feed pass after pass. The feed takes each pass for an epoch, and so gives it an order of its own."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.number = 0
        """Passes completed in the whole run."""
        self.ended = False
        """Whether this pass is known to have no further round."""
        self._started = False
        self._mark: Any = None
        self._state_at_mark: dict[str, Any] | None = None
        """Kept when the pass that the newest mark lies in is left, as a feed cannot go back that far."""
        self._rewound_to: dict[str, Any] | None = None

    def take(self, rounds: int) -> Window | None:
        """The next window of this pass; None after its last."""
        if self.ended:
            return None
        if not self._started:
            self.feed.start(self.number)
            self._started = True
        window = self.feed.take(rounds)
        self.ended = window is None or self.feed.exhausted
        return window

    def cycle(self, rounds: int) -> Window:
        """The next window, from a new pass if need be. Earlier windows must have been fetched."""
        if (window := self.take(rounds)) is None:
            self.restart()
            window = self.take(rounds)
        if window is None:
            raise ConfigurationError(
                f"The {self.feed.context.name} is empty when read again. Its __iter__ must start afresh each time."
            )
        return window

    def restart(self) -> None:
        if self._mark is not None and self._state_at_mark is None:
            earlier = copy.copy(self)
            earlier.rewind(self._mark)
            self._state_at_mark = copy.deepcopy(earlier.state_dict())
        self.feed.reset()
        self.number, self.ended, self._started = self.number + 1, False, False

    def mark(self) -> Any:
        self._mark, self._state_at_mark = (self.number, self.ended, self.feed.mark()), None
        return self._mark

    def rewind(self, mark: Any) -> None:
        """Make `state_dict` describe the newest mark."""
        if mark[0] == self.number:
            self.ended = mark[1]
            self.feed.rewind(mark[2])
        else:
            self._rewound_to = self._state_at_mark

    def state_dict(self) -> dict[str, Any]:
        return self._rewound_to or {"pass": self.number, "ended": self.ended, "feed": self.feed.state_dict()}

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        self.number, self.ended = states[0]["pass"], states[0]["ended"]
        self.feed.load_state_dict([state["feed"] for state in states])

    def __copy__(self) -> "Passes":
        """One whose position can be moved without moving this one's."""
        twin = object.__new__(Passes)
        vars(twin).update(vars(self), feed=copy.copy(self.feed))
        return twin


class CompositeFeed(Feed):
    """A feed over several others. It keeps their positions together with its own."""

    _kind: str

    def __init__(self, feeds: dict[str, Feed], context: FeedContext) -> None:
        super().__init__(context)
        self._parts = {name: Passes(feed) for name, feed in feeds.items()}
        self._steps = 0
        """Windows taken in this epoch."""
        self._finished: tuple[str, ...] = ()
        """The parts that have been read to their end in this epoch."""

    def reset(self) -> None:
        self.index, self._steps, self._finished, self.exhausted = 0, 0, (), False

    def close(self) -> None:
        for part in self._parts.values():
            part.feed.close()

    def mark(self) -> Any:
        return self.index, self._steps, self._finished, self.exhausted, [part.mark() for part in self._parts.values()]

    def rewind(self, mark: Any) -> None:
        self.index, self._steps, self._finished, self.exhausted, marks = mark
        for part, own in zip(self._parts.values(), marks, strict=True):
            part.rewind(own)

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": self._kind,
            "index": self.index,
            "steps": self._steps,
            "finished": list(self._finished),
            "exhausted": self.exhausted,
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
        }

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        state = states[0]
        if state["index"] == 0 and state["kind"] != self._kind:
            return
        self._check_kind(state, self._kind)
        if state["parts"].keys() != self._parts.keys() and self.context.world.rank == 0:
            warn(
                f"The checkpoint trained on the loaders {list(state['parts'])}, but they are now {list(self._parts)}. "
                "Those in both go on where they stopped, and new ones start from their beginning."
            )
        self.index, self._steps, self.exhausted = state["index"], state["steps"], state["exhausted"]
        self._finished = tuple(name for name in state["finished"] if name in self._parts)
        for name, part in self._parts.items():
            if name in state["parts"]:
                part.load_state_dict([each["parts"][name] for each in states])

    def __copy__(self) -> "CompositeFeed":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _parts={name: copy.copy(part) for name, part in self._parts.items()})
        return twin
