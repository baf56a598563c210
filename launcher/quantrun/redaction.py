"""Keeping tokens and passwords out of everything that is written down."""

import os
import re

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY|APIKEY)($|_)")
# Such a variable says where a secret is, or whether to use it.
_HARMLESS_NAME = re.compile(r"_(PATH|FILE|DIR)$|DISABLE")
# A Hugging Face token, and the password in a URL.
_SECRET_SHAPE = re.compile(r"hf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]{0,200}:[^/\s@$]{1,200}(?=@)")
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
