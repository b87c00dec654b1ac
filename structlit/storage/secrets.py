"""Keeping credentials out of messages and records."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|secret|credentials?|(api|access|secret|private|account)_?key"
    r"|(api|access|auth|bearer|hf|hub|sas|session)_?token|connection_string|authorization)$|^token$",
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|connection_string|cookie|sig", re.IGNORECASE)
# A password may hold slashes, as an AWS secret does. Over HTTP a lone user name is a token; elsewhere it is no secret.
_LOGIN = re.compile(r"(?<=://)[^/\s:@]*:(?!\d+/)(\S*)@|(?:(?<=http://)|(?<=https://))([^/\s:@]+)@")


def is_secret(name: str, value: object) -> bool:
    """Whether a hyperparameter or config entry holds a credential. `pad_token` and `sort_key` do not."""
    is_named = name == "storage_options" or bool(_SECRET_NAME.search(name))
    return is_named and not isinstance(value, int | float | None)


def redact(text: str) -> str:
    """Text with the passwords and query strings of its URLs taken out."""
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", _LOGIN.sub("", text))


def secrets_of(url: str, options: Mapping[str, object]) -> Iterator[str]:
    """The passwords in a URL, and the credentials among its storage options."""
    logins = [match[1] or match[2] or "" for match in _LOGIN.finditer(url)]
    return _secrets({"url": {"pass": logins + [unquote(login) for login in logins]}, **options})


def _secrets(value: object, secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _secrets(item, secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str) and len(value) > 3:
        yield value
