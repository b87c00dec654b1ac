"""The names in a run folder. They are part of its format."""

RUN_FILE = "run.json"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
REPORT = "report.json"
STORED_CONFIG = "resolved-config.yaml"
"""Not config.yaml, which may be the user's own file."""
