"""Weights & Biases."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from structlit.errors import ConfigurationError
from structlit.loggers.arguments import check_arguments
from structlit.loggers.builtin import LoggerContext, require
from structlit.loggers.tracker import Connection, Row, Tracker
from structlit.storage import Location

_STEP = "trainer/global_step"


class WandbLogger(Tracker):
    """Logs to a W&B run whose id is the run folder's, so a resumed run continues it. `experiment` is the `wandb.Run`.

    Other keywords go to `wandb.init`. A run that the script has started itself is used, and left open.
    """

    def __init__(
        self,
        name: str | None = None,
        save_dir: str | os.PathLike[str] | None = None,
        *,
        project: str | None = None,
        id: str | None = None,
        offline: bool = False,
        version: str | None = None,
        dir: str | os.PathLike[str] | None = None,
        entity: str | None = None,
        group: str | None = None,
        job_type: str | None = None,
        tags: Sequence[str] | None = None,
        anonymous: bool | None = None,
        log_model: bool | str = False,
        prefix: str = "",
        experiment: Any = None,
        checkpoint_name: str | None = None,
        add_file_policy: str = "mutable",
        **options: Any,
    ) -> None:
        require(self, "wandb", "wandb")
        check_arguments(
            WandbLogger.__init__,
            options,
            _init_arguments() if options else (),
            anonymous=anonymous,
            log_model=log_model,
            prefix=prefix,
            experiment=experiment,
        )
        if id and version and id != version:
            raise ConfigurationError(f"WandbLogger has {id=} and {version=}, but both name the run. Drop one.")
        save_dir, id = dir or save_dir, id or version
        if save_dir is not None and not Location.of(save_dir).is_local:
            raise ConfigurationError("WandbLogger's save_dir is a URL, but wandb keeps its files on local disk.")
        self.name, self.save_dir = name, save_dir
        self._options = {
            "project": project,
            "id": id,
            "entity": entity,
            "group": group,
            "job_type": job_type,
            "tags": tags,
        }
        self._options |= ({"mode": "offline"} if offline else {}) | options

    def _folder(self, context: LoggerContext) -> Location | None:
        if chosen := self.save_dir or os.environ.get("WANDB_DIR"):
            return Location.of(chosen)
        return context.folder if context.folder and context.folder.is_local else Location.of(".")

    def _connect(self, context: LoggerContext) -> Connection:
        folder = self._folder(context)
        assert folder is not None
        os.makedirs(folder.url, exist_ok=True)
        options = {"dir": folder.url, "resume": "allow", "name": self.name} | self._options
        options["id"] = options["id"] or os.environ.get("WANDB_RUN_ID") or context.run_id
        return _Run(options)


def _init_arguments() -> list[str]:
    import wandb

    return list(inspect.signature(wandb.init).parameters)


class _Run(Connection):
    def __init__(self, options: dict[str, Any]) -> None:
        import wandb

        self._ours = wandb.run is None
        self.experiment = wandb.run or wandb.init(**options)
        # W&B drops a row whose own step is not the highest yet, as those just after a resume are not.
        self.experiment.define_metric(_STEP)
        self.experiment.define_metric("*", step_metric=_STEP)

    def write_rows(self, rows: list[Row]) -> None:
        for metrics, step, _ in rows:
            self.experiment.log({**metrics, _STEP: step})

    def write_hparams(self, params: dict[str, Any]) -> None:
        self.experiment.config.update(params, allow_val_change=True)

    def write_image(self, name: str, picture: Any, step: int) -> None:
        import wandb
        from PIL import Image

        self.experiment.log({name: wandb.Image(Image.fromarray(picture)), _STEP: step})

    def close(self, status: str) -> None:
        if self._ours:
            self.experiment.finish(exit_code=int(status != "success"))
