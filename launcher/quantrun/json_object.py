"""Reading a JSON file that must hold an object."""

import json
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal, first_line


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} does not hold a JSON object.")
    return content
