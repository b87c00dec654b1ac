import pytest
import torch

from tests.porting import ports
from tests.porting.both import OURS, THEIRS, assert_agree, fit, fit_both
from tests.support.tasks import assert_same


@pytest.mark.parametrize("port", ports.PORTS)
def test_a_renamed_module_gives_lightnings_weights_and_logged_values(port):
    theirs, ours = fit_both(port)
    assert theirs.rows
    assert_agree(theirs, ours)
    assert ours.trainer.current_epoch == theirs.trainer.current_epoch - (port is ports.stream)


def test_the_plateau_port_cuts_its_rate_and_stops_early():
    ours = fit(OURS, ports.plateau)
    assert len(set(ours.values("lr"))) > 1
    assert ours.trainer.current_epoch < 20


def test_validate_test_and_predict_agree():
    theirs, ours = fit_both(ports.classifier)
    for verb in ("validate", "test"):
        (expected,) = getattr(theirs.trainer, verb)(theirs.module, **theirs.data, verbose=False)
        assert getattr(ours.trainer, verb)(ours.module, **ours.data) == pytest.approx(expected)
    expected, actual = (torch.cat(run.trainer.predict(run.module, **run.data)) for run in (theirs, ours))
    assert torch.equal(actual, expected)
    assert ours.trainer.loggers[0].hparams == theirs.trainer.loggers[0].hparams


def test_the_default_fused_optimizer_agrees_to_rounding():
    theirs, ours = fit(THEIRS, ports.language_model), fit(OURS, ports.language_model, fuse_optimizer=True)
    assert_same(ours.module, theirs.module, 1e-5)
