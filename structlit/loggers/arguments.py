"""Constructor arguments that are misspelt, or that ask for what only Lightning's loggers do."""

import inspect
from collections.abc import Callable, Iterable

from structlit.errors import ConfigurationError, nearest

_ALTERNATIVES = {
    "anonymous": "Run `wandb login`, or pass offline=True.",
    "experiment": "Leave it out: a run that the script has started with wandb.init is used.",
    "log_graph": "Call self.logger.experiment.add_graph(self, example) in on_fit_start.",
    "log_model": "Checkpoints stay in run_dir, which may be a bucket.",
    "prefix": "Put it in the names that you log.",
    "save_dir": "Pass the folder as tracking_uri.",
    "sub_dir": 'Make it part of version, as in version="first/train".',
}


def check_arguments(
    init: Callable[..., None], others: Iterable[str], passed_on: Iterable[str] = (), **unsupported: object
) -> None:
    """Refuse, all at once, the `others` that are not `passed_on` and the `unsupported` that are switched on."""
    who, passed_on = init.__qualname__.partition(".")[0], list(passed_on)
    _, *parameters = inspect.signature(init).parameters.values()
    own = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    lines = [f"{who}'s {name} is not supported. {_ALTERNATIVES[name]}" for name, value in unsupported.items() if value]
    for name in others:
        if name not in passed_on:
            match = nearest(name, own + passed_on)
            fix = f"Did you mean {match!r}?" if match else "Leave it out, or see docs/logging.md for those that it has."
            lines.append(f"{who} has no argument {name!r}. {fix}")
    if lines:
        raise ConfigurationError("\n".join(lines))
