"""Which fused groups the patterns of `ignore` or of an override select."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass

from quantrun.errors import Refusal
from quantrun.families import GroupId
from quantrun.sources.architecture import Architecture


@dataclass(frozen=True)
class Selection:
    groups: set[GroupId]
    # Patterns that match no linear of a decoder layer.
    idle: list[str]


def matches(pattern: str, module: str) -> bool:
    """A pattern selects a module by its name, by its weight's name on disk, or by a module that contains it."""
    if pattern.startswith("re:"):
        return any(re.match(pattern.removeprefix("re:"), name) for name in (module, f"{module}.weight"))
    return any(fnmatch.fnmatchcase(f"{module}.weight", glob) for glob in (pattern, f"{pattern}.*"))


def select(patterns: Iterable[str], architecture: Architecture, setting: str) -> Selection:
    members = {group: architecture.family.linear_names(group) for group in architecture.group_ids()}
    family = architecture.family
    joined = {
        name: family.stored_names(group)
        for group, names in members.items()
        for name in names
        if family.group(group.group).joined_as
    }
    found = {
        pattern: {
            name
            for names in members.values()
            for name in names
            if any(matches(pattern, own) for own in (name, family.in_model(name), *joined.get(name, ())))
        }
        for pattern in patterns
    }
    selected = set().union(*found.values())
    for names in members.values():
        left_out = [name for name in names if name not in selected]
        if left_out and len(left_out) < len(names):
            taken = next(name for name in names if name in selected)
            raise Refusal(
                f"{setting} selects {taken} but not {left_out[0]}. Servers fuse them, so they need one scheme: "
                "select all of the group or none."
            )
    return Selection(
        {group_id for group_id, names in members.items() if names[0] in selected},
        [pattern for pattern, names in found.items() if not names],
    )
