"""The last line of a model card lists its checkpoint's files, so that one is never replaced along with a user's."""

import json
import re
from contextlib import suppress
from pathlib import Path

CARD = "README.md"
_LINE = re.compile(rb"^<!-- quantrun wrote (\[.*\]) -->\s*$", re.MULTILINE)
# What a file manager, Python or an upload leaves behind.
_WORTHLESS = (".DS_Store", "__pycache__", ".cache")


def inventory_line(folder: Path) -> str:
    names = json.dumps(sorted({CARD, *(path.name for path in folder.iterdir())}))
    return "\n<!-- quantrun wrote {} -->\n".format(names.replace(">", "\\u003e"))


def added_files(folder: Path) -> list[str] | None:
    """None if the folder has no inventory."""
    with suppress(OSError, ValueError, TypeError):
        if line := _LINE.search((folder / CARD).read_bytes()):
            return sorted({path.name for path in folder.iterdir()} - {*json.loads(line[1]), *_WORTHLESS})
    return None
