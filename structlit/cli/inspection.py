"""`inspect` and `verify`, which show the state of a run or a checkpoint."""

import json
import math
from datetime import timedelta
from functools import partial
from typing import Any

from structlit.checkpoint.folder import read_file
from structlit.checkpoint.manifest import MANIFEST, Manifest
from structlit.cli.run_folder import PATIENCE, Source, open_source, read_curves
from structlit.errors import DamagedCheckpointError
from structlit.run.report import is_live, read_report
from structlit.storage import Location, retrying
from structlit.storage.layout import json_number
from structlit.utils.text import memory, printable, table

_table = partial(table, indent="")


def inspect(url: str, options: dict[str, Any], as_json: bool) -> None:
    facts = _facts(open_source(url, options))
    print(json.dumps(facts, indent=1) if as_json else "\n\n".join(filter(None, _paragraphs(facts))))


def _facts(source: Source) -> dict[str, Any]:
    listing, location = source.checkpoints, source.location
    best = (listing.committed[0][1].best or {}).get("sequence") if listing.committed else None
    facts: dict[str, Any] = {
        "location": str(location),
        "checkpoints": [_checkpoint(folder, manifest, best) for folder, manifest in listing.committed],
        "damaged": [why for _, why in listing.damaged],
        "unfinished": [str(folder) for folder in listing.unfinished],
    }
    if source.is_run:
        report = retrying(lambda: read_report(location), "read", location, PATIENCE)
        status = "unknown" if report is None else report["status"]
        facts["status"] = "killed" if report and status == "running" and not is_live(report) else status
        facts["report"] = report
        facts["metrics"] = {name: _extremes(curve) for name, curve in read_curves(location).items() if name != "epoch"}
    return facts


def _checkpoint(folder: Location, manifest: Manifest, best: int | None) -> dict[str, Any]:
    names = ("step", "epoch", "created", "seed", "world_size", "strategy", "weights_only", "structlit_version")
    return {
        "name": folder.name,
        "location": str(folder),
        "best": manifest.sequence == best,
        "monitor": (manifest.best or {}).get("monitor"),
        **{name: getattr(manifest, name) for name in names},
        "metrics": {name: json_number(value) for name, value in manifest.metrics.items()},
        "files": {name: receipt["size"] for name, receipt in manifest.files.items()},
    }


def _extremes(curve: list[tuple[int, float]]) -> dict[str, Any]:
    numbers = [value for _, value in curve if not math.isnan(value)] or [math.nan]
    values = {"last": curve[-1][1], "min": min(numbers), "max": max(numbers)}
    return {name: json_number(value) for name, value in values.items()} | {"step": curve[-1][0]}


def _paragraphs(facts: dict[str, Any]) -> list[str]:
    checkpoints = facts["checkpoints"]
    problems = [f"Damaged: {why}" for why in facts["damaged"]] + [f"Unfinished: {url}" for url in facts["unfinished"]]
    trouble = "\n".join(map(printable, problems))
    if "status" not in facts:
        return [*(_one_checkpoint(checkpoints[0]) if len(checkpoints) == 1 else [_listing(checkpoints)]), trouble]
    rows = [
        (name, *(_number(each[key]) for key in ("last", "min", "max")), each["step"])
        for name, each in facts["metrics"].items()
    ]
    metrics = _table([("metric", "last", "min", "max", "last step"), *rows]) if rows else "No metrics yet."
    return [_table(_overview(facts)), _listing(checkpoints), trouble, metrics]


def _overview(facts: dict[str, Any]) -> list[tuple[str, object]]:
    report, status = facts["report"], facts["status"]
    if report is None:
        return [("run", facts["location"]), ("status", "unknown: there is no report.json")]
    why = (
        f"no sign of life since {report['updated']}" if status == "killed" else report["error"] or report["stop_reason"]
    )
    planned = f" of {report['planned_steps']}" if report["planned_steps"] else ""
    total, train = (timedelta(seconds=round(report["times"][name])) for name in ("total", "train"))
    rows: list[tuple[str, object]] = [
        ("run", facts["location"]),
        ("status", f"{status} ({why})" if why else status),
        ("steps", f"{report['steps']}{planned}"),
        ("epochs", report["epochs"]),
        ("started", report["started"]),
        ("time", f"{total}, of which training {train}"),
        ("seed", report["seed"]),
    ]
    if best := report["best"]:
        rows.append(("best", f"{best['monitor']} {_number(best['score'])} at step {best['step']}"))
    return rows


def _listing(checkpoints: list[dict[str, Any]]) -> str:
    rows = []
    for index, each in enumerate(checkpoints):
        marks = {"last": index == 0, "best": each["best"], "weights only": each["weights_only"]}
        score = each["metrics"].get(each["monitor"])
        shown = "" if score is None else f"{each['monitor']} {_number(score)}"
        size, notes = memory(sum(each["files"].values())), ", ".join(name for name, on in marks.items() if on)
        rows.append((each["name"], each["step"], each["epoch"], size, shown, notes))
    return _table([("checkpoint", "step", "epoch", "size", "score", ""), *rows]) if rows else "No whole checkpoint."


def _one_checkpoint(checkpoint: dict[str, Any]) -> list[str]:
    overview = [
        ("checkpoint", checkpoint["location"]),
        *((name, checkpoint[name]) for name in ("step", "epoch", "created", "seed", "strategy", "world_size")),
        ("holds", "weights only" if checkpoint["weights_only"] else "all that is needed to resume"),
    ]
    files = [*checkpoint["files"].items(), ("total", sum(checkpoint["files"].values()))]
    metrics = [(name, _number(value)) for name, value in checkpoint["metrics"].items()]
    return [
        _table(overview),
        _table([("file", "size"), *((name, memory(size)) for name, size in files)]),
        _table([("metric", "value"), *metrics]) if metrics else "",
    ]


def _number(value: float | str) -> str:
    return f"{float(value):.6g}"


def verify(url: str, options: dict[str, Any]) -> bool:
    """Whether there is a checkpoint, and every file of every checkpoint is as it was written."""
    source = open_source(url, options)
    listing = source.checkpoints
    whole, damaged = 0, len(listing.damaged)
    for folder, manifest in listing.committed:
        faults = [fault for name in manifest.files if (fault := _damage(folder, manifest, name))]
        if faults and not retrying((folder / MANIFEST).exists, "read", folder, PATIENCE):
            _print_verdict(
                "gone", f"{folder.name} was deleted meanwhile, as a live run does with its older checkpoints."
            )
            continue
        for fault in faults:
            _print_verdict("DAMAGED", fault)
        if not faults:
            size = memory(sum(receipt["size"] for receipt in manifest.files.values()))
            _print_verdict("ok", f"{folder.name} ({len(manifest.files)} files, {size})")
        whole, damaged = whole + (not faults), damaged + bool(faults)
    for _, why in listing.damaged:
        _print_verdict("DAMAGED", why)
    for folder in listing.unfinished:
        _print_verdict("unfinished", f"{folder.name} is being written, or its write was cut short. It is never used.")
    print(f"{whole} whole, {damaged} damaged." if whole or damaged else f"{source.location} holds no checkpoint.")
    return whole > 0 and not damaged


def _damage(folder: Location, manifest: Manifest, name: str) -> str | None:
    try:
        retrying(partial(read_file, folder, manifest, name), "read", folder / name, PATIENCE)
    except DamagedCheckpointError as error:
        return str(error)
    return None


def _print_verdict(verdict: str, text: str) -> None:
    print(f"{verdict:<11}{printable(text)}", flush=True)
