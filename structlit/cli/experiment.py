"""A whole config, checked: what to build for a call."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer

from structlit.cli.config import CLASS_PATH, INHERITED
from structlit.cli.resolve import Recipe, bind, build, check, recipe, written
from structlit.data import DataModule
from structlit.engine import Engine
from structlit.errors import ConfigurationError, warn
from structlit.run.hooks import defines
from structlit.task import TaskModule

_SCHEDULE_HINTS = {"interval": str, "frequency": int, "monitor": str | None, "strict": bool, "name": str | None}


@dataclass
class Plan:
    seed: int | None
    model: Recipe
    data: Recipe | None
    optimizer: Recipe | None
    scheduler: Recipe | None
    schedule: dict[str, Any]
    """How the Engine steps the scheduler."""
    engine: Recipe
    ckpt_path: str | None
    then_test: bool

    def sections(self) -> dict[str, Any]:
        """As a config says it, but for `ckpt_path`."""
        sections = {
            "seed_everything": False if self.seed is None else self.seed,
            "model": written(self.model),
            "data": written(self.data),
            "optimizer": written(self.optimizer),
            "lr_scheduler": self.scheduler and written(self.scheduler) | self.schedule,
            "engine": written(self.engine),
            "then_test": self.then_test,
        }
        return {name: section for name, section in sections.items() if section is not None}

    def build_module(self) -> TaskModule:
        module = build(self.model)
        if not isinstance(module, TaskModule):
            raise ConfigurationError(f"model made a {type(module).__name__}, but it must make a TaskModule.")
        if self.optimizer is not None:
            if defines(module, "configure_optimizers"):
                warn(f"The config's optimizer replaces {type(module).__name__}.configure_optimizers.")
            # Not a closure, so that it goes to the workers, and into a copy of the module, with the module itself.
            parts = (module, build(self.optimizer), build(self.scheduler), self.schedule)
            vars(module)["configure_optimizers"] = partial(_configure_optimizers, *parts)
        return module


def _configure_optimizers(module: TaskModule, make: Any, make_scheduler: Any, schedule: dict[str, Any]) -> Any:
    optimizer = make(module.parameters())
    if make_scheduler is None:
        return optimizer
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make_scheduler(optimizer), **schedule}}


def make_plan(sections: dict[str, Any]) -> Plan:
    def optional(name: str, base: type, positional: int = 0) -> Recipe | None:
        return None if sections.get(name) is None else recipe(sections[name], name, base, positional)

    if sections.get("model") is None:
        raise ConfigurationError("There is no model. Pass --config run.yaml, or name a class with --model.")
    engine = _engine(sections.get("engine") or {})
    scheduler, schedule = _scheduler(sections.get("lr_scheduler"))
    if scheduler is not None and sections.get("optimizer") is None:
        raise ConfigurationError("lr_scheduler is set, but optimizer is not. Set both, or use configure_optimizers.")
    return Plan(
        seed=_seed(check(sections.get("seed_everything"), bool | int | None, "seed_everything"), engine),
        model=recipe(sections["model"], "model", TaskModule),
        data=optional("data", DataModule),
        optimizer=optional("optimizer", Optimizer, positional=1),
        scheduler=scheduler,
        schedule=schedule,
        engine=engine,
        ckpt_path=check(sections.get("ckpt_path"), str | None, "ckpt_path"),
        then_test=check(sections.get("then_test", False), bool, "then_test"),
    )


def _engine(section: dict[Any, Any]) -> Recipe:
    for key in section:
        try:
            # The Engine knows what to say about the arguments of Lightning's Trainer.
            Engine.__new__(Engine, **{str(key): section[key]})
        except ConfigurationError as error:
            raise ConfigurationError(f"Unknown key {f'engine.{key}'!r}: {error}") from None
    return bind(Engine, section, "engine")


def _scheduler(spec: Any) -> tuple[Recipe | None, dict[str, Any]]:
    if not isinstance(spec, dict):
        return None if spec is None else recipe(spec, "lr_scheduler"), {}
    inherited = spec.get(INHERITED, {})
    schedule = {
        key: check(value, _SCHEDULE_HINTS[key], f"lr_scheduler.{key}")
        for key, value in (inherited | spec).items()
        if key in _SCHEDULE_HINTS
    }
    own = {key: value for key, value in spec.items() if key not in schedule}
    own[INHERITED] = {key: value for key, value in inherited.items() if key not in schedule}
    if str(own.get(CLASS_PATH)).endswith("cli.ReduceLROnPlateau"):
        # Lightning's subclass only adds `monitor`.
        own[CLASS_PATH] = "ReduceLROnPlateau"
    return recipe(own, "lr_scheduler", positional=1, also=list(_SCHEDULE_HINTS)), schedule


def _seed(given: bool | int | None, engine: Recipe) -> int | None:
    of_engine: int | None = engine.arguments.get("seed")
    if given is False:
        return None
    if given is None or given is True:
        return of_engine or 0
    if of_engine not in (None, given):
        raise ConfigurationError(f"seed_everything is {given}, but engine.seed is {of_engine}. Set only the first.")
    return given
