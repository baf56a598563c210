"""`data.split`, as in test, test[:512] or train[10%:20%]+test. `datasets` takes no such slices of a stream."""

import re
from typing import NamedTuple

from quantrun.errors import Refusal

_BOUND = r"\s*(-?\d[\d_]{0,17}%?)?\s*"
_PART = re.compile(rf"\s*([\w.-]*)\s*(?:\[{_BOUND}:{_BOUND}])?\s*")


class Part(NamedTuple):
    start: str | None
    stop: str | None

    def bounds(self, size: int | None) -> tuple[int, int | None]:
        def bound(text: str | None) -> int | None:
            if text is None or (text[0] != "-" and text[-1] != "%"):
                return None if text is None else int(text.replace("_", ""))
            if size is None:
                raise Refusal(f"data.split counts {text} of the rows, whose number is not known. Count from the start.")
            number = int(text.rstrip("%").replace("_", ""))
            number = round(size * number / 100) if text[-1] == "%" else number
            return max(0, size + number) if text[0] == "-" else number

        return bound(self.start) or 0, bound(self.stop)


def parse_split(split: str | None) -> list[tuple[str, Part]]:
    """A part without a name is of the default split."""
    parts = [_PART.fullmatch(part) for part in (split or "").split("+")]
    if not all(parts):
        raise Refusal(f"bad value {split!r:.60} for data.split: it should be like test, test[:512] or train[10%:20%].")
    return [(part[1], Part(part[2], part[3])) for part in parts if part]
