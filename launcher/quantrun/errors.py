"""The errors that users see as one message, each with its exit code, and the helpers that word them."""

import difflib
import os
import re
from collections.abc import Iterable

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


class QuantrunError(Exception):
    """The base of the errors that are shown as a message, without a traceback."""

    exit_code = 1
    # Set on a copy of another rank's error, so that only that rank reports it.
    reported_elsewhere = False


class Refusal(QuantrunError):
    """The job cannot work as given. Nothing was started and nothing was written."""

    exit_code = 2


class FormatRefusal(Refusal):
    """A checkpoint cannot be written or served as asked. Callers with other flags give their own advice."""

    def __init__(self, problem: str, advice: str = "", working_formats: list[str] | None = None) -> None:
        """`working_formats` are the formats that could hold the result.

        It is None where the format that was asked for can hold it, but no serving engine loads it.
        """
        super().__init__(f"{problem} {advice}".strip())
        self.problem, self.working_formats = problem, working_formats


class RunFailure(QuantrunError):
    """The job started and could not finish. Finished layers are in the journal."""


class AccuracyMissed(RunFailure):
    """The result is outside the job's limits. No checkpoint was published, and the journal is kept."""


class Stopped(QuantrunError):
    """The job was told to stop, and continues when it is run again."""

    exit_code = 75

    def __init__(
        self, message: str = "the job was stopped. Run it again to continue from its finished layers."
    ) -> None:
        super().__init__(message)


def suggest(unknown: str, known: Iterable[str]) -> str:
    """The sentence that follows a complaint about a misspelt name."""
    choices = list(known)
    closest = difflib.get_close_matches(unknown.lower().replace("-", "_"), choices, n=1)
    return f"Did you mean '{closest[0]}'?" if closest else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """A library's error without the pages of advice that some append."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def last_line(error: BaseException) -> str:
    """The last line of an error, for a compiler that quotes the source before it gives the cause."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


def describe_os_error(error: OSError) -> str:
    reason = error.strerror or first_line(error)
    return f"cannot use {error.filename!s:.300}: {reason}." if error.filename else f"the system says: {reason}."


def printable(text: str) -> str:
    """Escape all unprintable characters but newlines.

    Messages quote names and values from files, which must not be able to control the terminal.
    """
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1] for character in text
    )


def is_secret_name(variable: str) -> bool:
    """Whether an environment variable's name suggests that it holds a secret."""
    return bool(_SECRET_NAME.search(variable.upper())) and not _HARMLESS_NAME.search(variable.upper())


def redacted(text: str) -> str:
    """The text with "[secret]" in place of secret variables' values, hub tokens and credentials in URLs."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and not value.startswith("/") and value in text and is_secret_name(name):
            text = text.replace(value, "[secret]")
    return _SECRET_SHAPE.sub("[secret]", text)


def holds_secret(text: str) -> bool:
    return redacted(text) != text
