"""Batches that hold one batch from each of several training loaders."""

from collections.abc import Callable
from typing import Any

from structlit.data.feed import Batch, Feed, FeedContext, Window
from structlit.data.passes import CompositeFeed
from structlit.data.transfer import copied


class CombinedFeed(CompositeFeed):
    """An epoch lasts until every loader has been read once. Those that end sooner start again."""

    _kind = "combined"

    def __init__(self, feeds: dict[str, Feed], assemble: Callable[[dict[str, Any]], Any], context: FeedContext) -> None:
        super().__init__(feeds, context)
        self._assemble = assemble
        self._longest = max(feeds, key=lambda name: feeds[name].length or 0)
        lengths = [feed.length for feed in feeds.values()]
        rounds = None if None in lengths else feeds[self._longest].length
        self._most = self._cap(rounds)
        self.length = rounds if self._most is None else min(self._most, rounds or self._most)

    def start(self, epoch: int) -> None:
        self.exhausted = self.exhausted or self._is_over()

    def _is_over(self) -> bool:
        at_limit = self._most is not None and self.index >= self._most
        return at_limit or all(name in self._finished or part.ended for name, part in self._parts.items())

    def take(self, rounds: int) -> Window | None:
        present: list[bool] = []
        first, mine, even = self.index, [], True
        while len(present) < rounds and not self.exhausted:
            windows = self._next_windows()
            if windows:
                even = even and all(window.even for window in windows.values())
                present.append(any(w.present[0] for name, w in windows.items() if name not in self._finished))
                self._newest = self._load(windows, ahead=len(present) < rounds)
                if present[-1]:
                    mine.append(self._newest)
                self.index += 1
            self.exhausted = self._is_over()
        return Window(first, present, iter(mine).__next__, even) if present else None

    def _next_windows(self) -> dict[str, Window]:
        """One round of every loader, or nothing once none is on its first pass of the epoch."""
        fresh = {name: part.take(1) for name, part in self._parts.items() if name not in self._finished}
        self._finished += tuple(name for name, window in fresh.items() if window is None)
        if not any(fresh.values()):
            return {}
        return {name: fresh.get(name) or part.cycle(1) for name, part in self._parts.items()}

    def _load(self, windows: dict[str, Window], ahead: bool) -> Batch:
        # Now and not when the step asks, because a loader may have to start again before the window is full.
        loaded: dict[str, Any] = {name: w.fetch() if w.present[0] else None for name, w in windows.items()}
        world = self.context.world
        for name, window in windows.items():
            if ahead and self._parts[name].feed.may_reuse:
                loaded[name] = copied(loaded[name])
            if not window.even:
                # At a loader's tail some ranks get nothing, but the step needs every part. They borrow one.
                has_it = world.all_gather(window.present[0], f"count of the {self.context.name}'s batches")
                if not all(has_it):
                    lent = world.broadcast(loaded[name], "borrowed batch", has_it.index(True))
                    loaded[name] = loaded[name] or lent
        return self._assemble({name: batch for name, (batch, _) in loaded.items()}), loaded[self._longest][1]

    def stand_in(self) -> Batch:
        return self._newest

    def reset(self) -> None:
        if self.index:
            for part in self._parts.values():
                part.restart()
        super().reset()
