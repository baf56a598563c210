"""Keeping tokens and passwords out of everything that is written down."""

import os
import re

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)($|_)|_(KEY|PAT)$")
# Such a variable says where a secret is, or whether to use it.
_HARMLESS_NAME = re.compile(r"_(PATH|FILE|DIR)$|DISABLE")
_SECRET_SHAPE = re.compile(
    r"hf_[A-Za-z0-9]{30,}"
    # The password in a URL, but not the tag before an image's digest.
    r"|(?<=://)[^/\s:@]{0,200}:[^/\s@$]{1,200}(?=@(?!sha256:))"
    # A token in place of the user's name.
    r"|(?<=https://)[^/\s:@$]{30,200}(?=@)"
)
# Anything shorter would be found by chance in ordinary text.
_SHORTEST_SECRET = 12


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable.upper())) and not _HARMLESS_NAME.search(variable.upper())


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and not value.startswith("/") and value in text and is_secret_name(name):
            text = text.replace(value, "[secret]")
    return _SECRET_SHAPE.sub("[secret]", text)


def holds_secret(text: str) -> bool:
    return redacted(text) != text
