"""A whole config, checked: what to build for a call."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer

from structlit.cli.config import CLASS_PATH, INHERITED
from structlit.cli.resolve import ClassSpec, bind_arguments, instantiate, resolve_class, resolve_value, to_config
from structlit.data import DataModule
from structlit.engine import Engine
from structlit.errors import ConfigurationError, warn
from structlit.run.hooks import defines
from structlit.task import TaskModule

_SCHEDULE_HINTS = {"interval": str, "frequency": int, "monitor": str | None, "strict": bool, "name": str | None}


@dataclass
class Experiment:
    seed: int | None
    model: ClassSpec
    data: ClassSpec | None
    optimizer: ClassSpec | None
    scheduler: ClassSpec | None
    schedule: dict[str, Any]
    """How the Engine steps the scheduler."""
    engine: ClassSpec
    ckpt_path: str | None
    then_test: bool

    def sections(self) -> dict[str, Any]:
        """As a config says it, but for `ckpt_path`."""
        sections = {
            "seed_everything": False if self.seed is None else self.seed,
            "model": to_config(self.model),
            "data": to_config(self.data),
            "optimizer": to_config(self.optimizer),
            "lr_scheduler": self.scheduler and to_config(self.scheduler) | self.schedule,
            "engine": to_config(self.engine),
            "then_test": self.then_test,
        }
        return {name: section for name, section in sections.items() if section is not None}

    def build_module(self) -> TaskModule:
        module = instantiate(self.model)
        if not isinstance(module, TaskModule):
            raise ConfigurationError(f"model made a {type(module).__name__}, but it must make a TaskModule.")
        if self.optimizer is not None:
            if defines(module, "configure_optimizers"):
                warn(f"The config's optimizer replaces {type(module).__name__}.configure_optimizers.")
            # Not a closure, so that it goes to the workers, and into a copy of the module, with the module itself.
            parts = (module, instantiate(self.optimizer), instantiate(self.scheduler), self.schedule)
            vars(module)["configure_optimizers"] = partial(_configure_optimizers, *parts)
        return module


def _configure_optimizers(module: TaskModule, make: Any, make_scheduler: Any, schedule: dict[str, Any]) -> Any:
    optimizer = make(module.parameters())
    if make_scheduler is None:
        return optimizer
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make_scheduler(optimizer), **schedule}}


def resolve_experiment(sections: dict[str, Any]) -> Experiment:
    def optional(name: str, base: type, positional: int = 0) -> ClassSpec | None:
        return None if sections.get(name) is None else resolve_class(sections[name], name, base, positional)

    if sections.get("model") is None:
        raise ConfigurationError("There is no model. Pass --config run.yaml, or name a class with --model.")
    engine = _engine(sections.get("engine") or {})
    scheduler, schedule = _scheduler(sections.get("lr_scheduler"))
    if scheduler is not None and sections.get("optimizer") is None:
        raise ConfigurationError("lr_scheduler is set, but optimizer is not. Set both, or use configure_optimizers.")
    return Experiment(
        seed=_seed(resolve_value(sections.get("seed_everything"), bool | int | None, "seed_everything"), engine),
        model=resolve_class(sections["model"], "model", TaskModule),
        data=optional("data", DataModule),
        optimizer=optional("optimizer", Optimizer, positional=1),
        scheduler=scheduler,
        schedule=schedule,
        engine=engine,
        ckpt_path=resolve_value(sections.get("ckpt_path"), str | None, "ckpt_path"),
        then_test=resolve_value(sections.get("then_test", False), bool, "then_test"),
    )


def _engine(section: dict[Any, Any]) -> ClassSpec:
    for key in section:
        try:
            # The Engine knows what to say about the arguments of Lightning's Trainer.
            Engine.__new__(Engine, **{str(key): section[key]})
        except ConfigurationError as error:
            raise ConfigurationError(f"Unknown key {f'engine.{key}'!r}: {error}") from None
    return bind_arguments(Engine, section, "engine")


def _scheduler(spec: Any) -> tuple[ClassSpec | None, dict[str, Any]]:
    if not isinstance(spec, dict):
        return None if spec is None else resolve_class(spec, "lr_scheduler"), {}
    inherited = spec.get(INHERITED, {})
    schedule = {
        key: resolve_value(value, _SCHEDULE_HINTS[key], f"lr_scheduler.{key}")
        for key, value in (inherited | spec).items()
        if key in _SCHEDULE_HINTS
    }
    own = {key: value for key, value in spec.items() if key not in schedule}
    own[INHERITED] = {key: value for key, value in inherited.items() if key not in schedule}
    if str(own.get(CLASS_PATH)).endswith("cli.ReduceLROnPlateau"):
        # Lightning's subclass only adds `monitor`.
        own[CLASS_PATH] = "ReduceLROnPlateau"
    return resolve_class(own, "lr_scheduler", positional=1, also=list(_SCHEDULE_HINTS)), schedule


def _seed(given: bool | int | None, engine: ClassSpec) -> int | None:
    of_engine: int | None = engine.arguments.get("seed")
    if given is False:
        return None
    if given is None or given is True:
        return of_engine or 0
    if of_engine not in (None, given):
        raise ConfigurationError(f"seed_everything is {given}, but engine.seed is {of_engine}. Set only the first.")
    return given
