"""Copying the files that travel with a model: tokenizer, templates, licence and the like."""

import shutil
from pathlib import Path

from quantrun.atomic import whole_file
from quantrun.exporters.contents import Contents
from quantrun.sources.source import Source


def copy_side_files(source: Source, contents: Contents, folder: Path) -> str | None:
    """Returns the name that the source's model card has in `folder`, where it makes way for the checkpoint's own."""
    files, card = {contents.place_side_file(name): file for name, file in source.side_files().items()}, None
    for name, file in (files | contents.copies).items():
        target = name
        if str(name).lower() == "readme.md":
            while target in files:
                target = Path(f"SOURCE_{target}")
            card = str(target)
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as original, whole_file(folder / target) as copy:
            shutil.copyfileobj(original, copy)
    return card
