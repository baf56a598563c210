"""The versions of the forms that users keep. A release reads those of all earlier ones."""

from typing import Any

from quantrun import __version__
from quantrun.errors import Refusal

VERSIONS = {"job file": 1, "cluster profile": 1, "journal": 1, "report": 1}


def check_version(found: Any, kind: str, place: object) -> None:
    if str(found).removesuffix(".0") != str(VERSIONS[kind]):
        raise Refusal(
            f"{place} is a {kind} of version {found!s:.20}, and quantrun {__version__} reads version {VERSIONS[kind]}. "
            "Use the release that wrote it, or a later one."
        )


def without_header(settings: dict[str, Any], kind: str, place: object) -> dict[str, Any]:
    """`version` and `$schema` describe the file, and set nothing. A file without a version has the first."""
    check_version(1 if settings.get("version") is None else settings["version"], kind, place)
    return {key: value for key, value in settings.items() if key not in ("version", "$schema")}
