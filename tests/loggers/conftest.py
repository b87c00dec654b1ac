import pytest


@pytest.fixture(autouse=True)
def offline_trackers(tmp_path, monkeypatch):
    """No tracker may try the network, or touch the files of whoever runs the tests."""
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_CONSOLE": "off",
        "WANDB_DISABLE_GIT": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "DO_NOT_TRACK": "true",
    }
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_DIR", "WANDB_RUN_ID", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
