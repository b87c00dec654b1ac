"""What `gpus` and `processes`, or Lightning's `accelerator` and `devices`, ask of this machine."""

import os
import re
from dataclasses import dataclass

from structlit.devices.machine import accelerator_count, accelerator_type
from structlit.errors import ConfigurationError
from structlit.utils.checks import check_choice, is_whole

_ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps", "xpu")


@dataclass(frozen=True)
class Selection:
    ids: tuple[int, ...]
    """The accelerator's devices, one for each process. None at all means the CPU."""
    processes: int
    """On each node."""
    argument: str | None = None
    """The argument that has fixed that number. Without one, a launcher may have any other."""
    value: object = None


def select(gpus: object, processes: int | None, accelerator: str, devices: object) -> Selection:
    _check_agreement(gpus, processes, accelerator, devices)
    if processes is not None:
        return Selection((), processes, "processes", processes)
    if _is_zero(gpus):
        return Selection((), 1)
    if gpus is not None:
        return _fixed("gpus", gpus, gpus, 'a count, a list of ids such as [0, 2], or "all"')
    visible, wanted = 0 if accelerator == "cpu" else accelerator_count(), _read_devices(devices)
    if wanted is None or wanted == "auto":
        ids = tuple(range(visible if wanted else min(visible, 1)))
        return Selection(ids, len(ids) or 1)
    if not visible and is_whole(wanted) and wanted > 0:
        return Selection((), wanted, "devices", devices)
    if accelerator == "cpu":
        raise ConfigurationError(f"devices={devices!r}, but on the CPU it must be a number of processes, 1 or more.")
    return _fixed("devices", devices, wanted, 'a count from 1, a list of ids such as [0, 2], or "auto"')


def _is_zero(gpus: object) -> bool:
    return gpus == 0 and not isinstance(gpus, bool)


def _check_agreement(gpus: object, processes: int | None, accelerator: str, devices: object) -> None:
    if gpus not in (None, 0) and processes is not None:
        raise ConfigurationError(
            f"gpus={gpus!r} and processes={processes} are both set. "
            "Use gpus for one process on each GPU, or processes to run on the CPU."
        )
    ours = f"processes={processes}" if processes is not None else f"gpus={gpus!r}" if gpus is not None else None
    if ours and devices is not None:
        raise ConfigurationError(f"{ours} and devices={devices!r} are both set. Use one or the other.")
    if accelerator == "auto":
        return
    present = accelerator_type()
    check_choice("accelerator", accelerator, tuple(dict.fromkeys([*_ACCELERATORS, present or "cpu"])))
    if ours and (accelerator == "cpu") != (processes is not None or _is_zero(gpus)):
        where = "a GPU" if accelerator == "cpu" else "the CPU"
        raise ConfigurationError(f"accelerator={accelerator!r}, but {ours} runs on {where}. Leave one of them out.")
    if accelerator != "cpu" and (present is None or accelerator not in ("gpu", present)):
        found = f"this machine's is {present!r}" if present else "this machine has no GPU"
        raise ConfigurationError(f'accelerator={accelerator!r}, but {found}. Use "auto", or "cpu".')


def _read_devices(devices: object) -> object:
    """Lightning also takes a count or ids as text, such as "2" or "0,1", and -1 for all."""
    if isinstance(devices, str) and re.fullmatch(r" *-?[0-9]+ *", devices):
        devices = int(devices)
    elif isinstance(devices, str) and re.fullmatch(r"( *[0-9]+ *,)+ *[0-9]* *", devices):
        devices = [int(part) for part in re.findall(r"[0-9]+", devices)]
    return "auto" if is_whole(devices) and devices == -1 else devices


def _fixed(argument: str, value: object, wanted: object, forms: str) -> Selection:
    asked, visible = f"{argument}={value!r}", accelerator_count()
    if wanted == "all" and argument == "gpus":
        if not visible:
            raise ConfigurationError('gpus="all", but this machine has no GPU. Leave gpus out to run on the CPU.')
        ids = tuple(range(visible))
    elif is_whole(wanted) and wanted > 0:
        ids = tuple(range(wanted))
    elif isinstance(wanted, list | tuple) and wanted and all(is_whole(i) and i >= 0 for i in wanted):
        ids = tuple(wanted)
    else:
        raise ConfigurationError(f"{asked}, but it must be {forms}.")
    if len(set(ids)) < len(ids):
        raise ConfigurationError(f"{asked} names a GPU twice. List each id once.")
    # SLURM can bind each task to one GPU, which is then all that the task sees.
    bound = visible == 1 and os.environ.get("SLURM_NTASKS", "") not in ("", "1") and "SLURM_LOCALID" in os.environ
    if max(ids) >= visible and not bound:
        every = '"all"' if argument == "gpus" else '"auto"'
        fewer = f"{argument}={visible}, {argument}={every}, or " if visible else ""
        raise ConfigurationError(
            f"{asked}, but this machine has {visible}. Use {fewer}processes={len(ids)} to run on the CPU."
        )
    return Selection(ids, len(ids), argument, value)
