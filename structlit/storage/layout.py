"""What all of a run folder's files share: their names, and how they spell a number."""

import json
import math

RUN_FILE = "run.json"
LOCK = ".lock"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
REPORT = "report.json"
STORED_CONFIG = "resolved-config.yaml"
"""Not config.yaml, which may be the user's own file."""


def json_number(value: float) -> float | str:
    """JSON has no NaN or infinity. These strings are the ones that `float` and JavaScript's `Number` both read."""
    return value if math.isfinite(value) else json.dumps(float(value))
