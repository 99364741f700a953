"""Keep credentials out of messages, and out of any pickle that may end up in a file."""

import copy
import re
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

_SECRET_OPTION = re.compile(r"secret|token|passw|key|auth|credential|connection_str|cookie", re.I)
_NAMES_A_KEY = re.compile(r"kms|key_?(id|file)", re.I)  # Such as the key that encrypts an upload.
# A password may have a slash in it. What follows a colon is otherwise a port.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s]*@|[^/:@\s]*:(?![0-9]+(?:/|$))[^@\s]*@)")
_QUERY = re.compile(r"\?[\w-]+=.*")
_QUERY_IN_TEXT = re.compile(r"\?[^\s'\"]+")


def is_http(url: str) -> bool:
    return re.search(r"(^|::)https?://", url, re.IGNORECASE) is not None


def public_url(address: str) -> str:
    """Return a URL without its login and its query. A path stays as it is."""
    if "://" not in address:
        return address
    shown = _LOGIN.sub("", address)
    return shown.partition("?")[0] if is_http(shown) else _QUERY.sub("", shown)


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    public: dict[str, Any] = {}
    for name, value in options.items():
        is_secret = _SECRET_OPTION.search(str(name)) and not _NAMES_A_KEY.search(str(name))
        if is_secret and not isinstance(value, bool):
            continue
        if isinstance(value, Mapping):
            public[name] = public_options(value)
        else:
            public[name] = public_url(value) if isinstance(value, str) else value
    return public


def masked(text: str, address: str, options: Mapping[str, object]) -> str:
    """Return a client library's message without the credentials of this URL and these options."""
    text = _LOGIN.sub("", _QUERY_IN_TEXT.sub("", text))
    logins = _LOGIN.findall(address)
    passwords = [part for login in logins for part in login[:-1].partition(":")[2].split("/")]
    for secret in (*_secrets_in(options), *passwords):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


class Private:
    """Settings that a copy or a spawned process gets whole, and any other pickle without secrets.

    Lightning writes hyperparameters into checkpoints and YAML files, whatever objects they are.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = dict(settings)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._settings.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (public_options(self._settings),)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self._settings, memo)


ForkingPickler.register(Private, lambda private: (dict, (list(private),)))


def _secrets_in(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(str(name)):
            yield value
