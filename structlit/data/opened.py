"""The loaders that a call has opened."""

from structlit.data.feed import Feed, FeedContext
from structlit.data.open import open_evaluation_feeds, open_training_feed

NamedFeeds = list[tuple[str, Feed]]
"""Each with the suffix for the names of its metrics."""


class Feeds:
    """It is empty in `setup`, which is where the data sets are made."""

    def __init__(self, accumulate: int) -> None:
        self._accumulate = accumulate
        self.loaders: dict[str, object] = {}
        """The user's own, under "train", "val", "test" and "predict"."""
        self.training: Feed | None = None
        self.evaluation: NamedFeeds = []
        self._opened: list[Feed] = []

    @property
    def train(self) -> Feed:
        """For code that runs only once the training data is open."""
        assert self.training is not None
        return self.training

    @property
    def steps_per_epoch(self) -> int | None:
        rounds = None if self.training is None else self.training.length
        return None if rounds is None else -(-rounds // self._accumulate)

    def open_training(self, loader: object, context: FeedContext) -> None:
        self.training = open_training_feed(loader, context, self._accumulate)
        self._opened.append(self.training)

    def open_evaluation(self, loaders: object, context: FeedContext) -> None:
        self.evaluation = self.open_extra(loaders, context)

    def open_extra(self, loaders: object, context: FeedContext) -> NamedFeeds:
        feeds = open_evaluation_feeds(loaders, context)
        self._opened += [feed for _, feed in feeds]
        return feeds

    def close(self) -> None:
        for feed in self._opened:
            feed.close()
