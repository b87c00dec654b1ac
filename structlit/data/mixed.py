"""Training steps that each draw from one of several data sets."""

from dataclasses import replace

from structlit.data.feed import Batch, Feed, FeedContext, Window
from structlit.data.mixing import Mixing
from structlit.data.passes import CompositeFeed
from structlit.errors import ConfigurationError


class MixedFeed(CompositeFeed):
    """Counts in steps and not in batches, so that neither ranks nor accumulation change what a step draws."""

    _kind = "mixed"
    mixes = True

    def __init__(self, feeds: dict[str, Feed], mixing: Mixing, context: FeedContext, rounds: int) -> None:
        super().__init__(feeds, context)
        self._mixing, self._rounds = mixing, rounds
        self._once = mixing.rule == "size_proportional" and mixing.steps_per_epoch is None
        """Whether an epoch is one pass over each set. Otherwise each is read on and on, whatever the epoch."""
        self._sizes = {name: -(-(feed.length or 0) // rounds) for name, feed in feeds.items()}
        if mixing.steps_per_epoch is None or mixing.rule == "size_proportional":
            self._require_lengths(feeds)
        steps = mixing.steps_per_epoch or sum(self._sizes.values())
        self._most = self._cap(steps * rounds)
        # As if every window were full, so that it gives the number of steps as any feed's length does.
        self.length = steps * rounds if self._most is None else min(steps * rounds, self._most)
        self._per_epoch = -(-self.length // rounds)

    def _require_lengths(self, feeds: dict[str, Feed]) -> None:
        for feed in feeds.values():
            if feed.length is None:
                other_rule = ', and mix by "ratios"' if self._mixing.rule == "size_proportional" else ""
                raise ConfigurationError(
                    f"mixing={self._mixing.rule!r} goes by the data sets' sizes, but the {feed.context.name} has no "
                    f"length. Give the MultiDataModule a steps_per_epoch{other_rule}."
                )

    def start(self, epoch: int) -> None:
        self._epoch = epoch
        self.exhausted = self._is_over()

    def _is_over(self) -> bool:
        if not self._once:
            return self._steps >= self._per_epoch
        at_limit = self._most is not None and self._steps * self._rounds >= self._most
        return at_limit or all(part.ended for part in self._parts.values())

    def take(self, rounds: int) -> Window | None:
        if self._most is not None:
            rounds = min(rounds, self._most - self._steps * self._rounds)
        window = None
        while window is None and not self.exhausted:
            self._name = self._choose()
            part = self._parts[self._name]
            if window := part.take(rounds) if self._once else part.cycle(rounds):
                window = replace(window, index=self.index, name=self._name)
                self.index += len(window.present)
                self._steps += 1
            self.exhausted = self._is_over()
        return window

    def _choose(self) -> str:
        sizes, world = self._steps_left() if self._once else self._sizes, self.context.world
        name = self._mixing.choose(sizes, self.context.seed, self._epoch, self._steps, self._per_epoch, world.device)
        if callable(self._mixing.rule) and world.size > 1:
            votes = world.sum([float(name == each) for each in sizes], "choice of data set")
            if max(votes) < world.size:
                chosen = [each for each, count in zip(sizes, votes, strict=True) if count]
                raise ConfigurationError(
                    f"The mixing function chose {chosen} on different ranks for one step. Let it depend only on its "
                    "arguments, the global random generators and synced metrics."
                )
        return name

    def _steps_left(self) -> dict[str, int]:
        """Drawing in proportion to these shuffles the epoch's steps, with no list of them to keep."""
        # At least 1, because a stream's length is only its own estimate.
        return {
            name: max(-(-((part.feed.length or 0) - part.feed.index) // self._rounds), 1)
            for name, part in self._parts.items()
            if not part.ended
        }

    def stand_in(self) -> Batch:
        return self._parts[self._name].feed.stand_in()

    def reset(self) -> None:
        if self._once and self.index:
            for part in self._parts.values():
                part.restart()
        super().reset()
