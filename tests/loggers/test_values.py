import pytest

from structlit.loggers.values import plain


@pytest.mark.parametrize("name", ["private_key", "bearer_token", "hub_token", "connection_string", "db_password"])
def test_a_hyperparameter_that_is_a_credential_is_withheld(name):
    shown = plain({name: "hunter2", "pad_token": "<pad>"})
    assert "hunter2" not in str(shown) and shown["pad_token"] == "<pad>"


def test_a_credential_is_withheld_whatever_holds_it():
    given = {"credentials": {"key": "a"}, "api_key": ["b"], "token": b"c", "pad_token": "<pad>", "secret": 3}
    assert plain(given) == {"credentials": "***", "api_key": "***", "token": "***", "pad_token": "<pad>", "secret": 3}
