"""Side files, which are copied unchanged from a model to its checkpoints: tokenizer, templates, licence and the like.

An allow-list chooses them. A fine-tune's folder also holds scripts, tokens and data, and people upload the result.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from quantrun.errors import Refusal
from quantrun.store.files import read_json_object

_TEMPLATE_FOLDER = "additional_chat_templates"
# Lists the steps that sentence-transformers runs after the model, each with a folder.
_MODULES = "modules.json"
# config.json is not among them: every exporter writes its own.
_ALLOWED = re.compile(
    r"""
    (generation|(audio_)?tokenizer|(video_|audio_)?(pre)?processor|sentence_\w+)_config\.json
    | config_sentence_transformers\.json | modules\.json
    | (tokenizer|special_tokens_map|added_tokens|tekken|normalizer|emoji|byte_maps|word_(shape|pronunciation))\.json
    | tokenizer\.\d[\d.]*\.json | (\w+_)?vocab(-src|-tgt|_v\d+)?\.(json|txt) | (merges|dict)\.txt | bpe\.codes
    | (source|target)\.spm | prophetnet\.tokenizer | [\w.-]+\.tiktoken
    | (tokenizer|tiktoken|spiece|spm\w*|sentencepiece(\.bpe)?|vocab|\w+_(tokenizer|vocab\w*))\.model(\.v\d\w*)?
    | chat_template\.(jinja|json) | additional_chat_templates/[^/]+\.jinja
    | (?i: readme\.md )
    # Licences have many names. The key to some software's licence is none.
    | (?i: (?!.*(key|token|server|secret)) (?=.*(licen[cs]e|notice|copying|us(ag)?e_policy))
           ( [\w -]+ (\.\d)? (\.(md|txt|rst|pdf))? ) )
    | LICEN[CS]E\.[A-Z]\w+
    """,
    re.VERBOSE,
)
_MODULE_FILE = re.compile(r"(\w+_)?config\.json|model\.safetensors|pytorch_model\.bin")
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from\s+\.([\w.]*)\s+import\s*(\([^)]*\)|.*)", re.MULTILINE)
_VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
# The config can name the tokenizer's class.
_TOKENIZER_PATTERNS = (
    *_VOCABULARY_PATTERNS,
    "*token*.json",
    "token*.py",
    "merges.txt",
    "chat_template.*",
    "config.json",
)


def may_be_side_file(name: str) -> bool:
    """Whether a hub repository's file is worth fetching. `side_files_in` decides once the configs are there."""
    return bool(_ALLOWED.fullmatch(name)) or name.endswith(".py") or ("/" not in name and is_vocabulary(Path(name)))


def is_of_a_module(name: str, folder: Path) -> bool:
    """Whether a step in the `modules.json` of `folder` needs the file at this path."""
    parent, _, file = name.rpartition("/")
    return parent in _module_folders(folder) and bool(_MODULE_FILE.fullmatch(file) or _ALLOWED.fullmatch(file))


def is_vocabulary(name: Path) -> bool:
    return any(fnmatch(str(name), pattern) for pattern in _VOCABULARY_PATTERNS)


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_PATTERNS)


def tokenizer_files(folder: Path) -> set[Path]:
    """Return the folder's files that decide which ids a text gets."""
    return {file for pattern in _TOKENIZER_PATTERNS for file in folder.glob(pattern) if file.is_file()}


def is_tokenizer_file(name: Path) -> bool:
    if len(name.parts) > 1:
        return name.parts[0] == _TEMPLATE_FOLDER
    return any(fnmatch(name.name, pattern) for pattern in _TOKENIZER_PATTERNS)


def prepares_inputs(name: Path) -> bool:
    """Whether the file belongs to the tokenizer or a processor, or is the generation config."""
    return is_tokenizer_file(name) or any(map(name.match, ("*process*.json", "*process*.py", "generation_config.json")))


def side_files_in(folder: Path) -> dict[Path, Path]:
    """Return a folder's side files, by their paths relative to it."""
    places = [folder / name for name in ("", _TEMPLATE_FOLDER, *_module_folders(folder))]
    names = [str(path.relative_to(folder)) for place in places for path in place.glob("*") if path.is_file()]
    kept = {name for name in names if _ALLOWED.fullmatch(name) or is_of_a_module(name, folder)}
    if not any(is_vocabulary(Path(name)) for name in kept):
        # A tokenizer with code of its own may call its vocabulary anything.
        kept |= {name for name in names if "/" not in name and is_vocabulary(Path(name))}
    return {Path(name): folder / name for name in sorted(kept | _code_files(folder, kept))}


def _modules(folder: Path) -> list[dict[str, Any]]:
    """Return the steps that sentence-transformers' `modules.json` lists, or none if it cannot be read."""
    with suppress(OSError, ValueError, TypeError):
        return [module for module in json.loads((folder / _MODULES).read_bytes()) if isinstance(module, dict)]
    return []


def _module_folders(folder: Path) -> list[str]:
    """Return the folders of the steps in `modules.json`, leaving out any that is not inside `folder`."""
    paths = (PurePosixPath(str(module.get("path") or "")) for module in _modules(folder))
    return [str(path) for path in paths if path.parts and not path.is_absolute() and ".." not in path.parts]


def _code_files(folder: Path, side_files: set[str]) -> set[str]:
    """Return the Python files that the configs name, and those that these import."""
    classes = [str(module.get("type")) for module in _modules(folder)]
    for name in ("config.json", *(name for name in side_files if name.endswith("_config.json"))):
        with suppress(Refusal):
            config = read_json_object(folder / name)
            classes += _strings([config.get("auto_map"), config.get("custom_pipelines")])
    waiting, found = [name.rpartition(".")[0].replace(".", "/") for name in classes], set[str]()
    while waiting:
        stem = waiting.pop()
        for name in {f"{stem}.py", f"{stem}/__init__.py"} - found:
            if re.fullmatch(r"[\w-]+(/[\w-]+)*", stem) and (folder / name).is_file():
                found.add(name)
                package = PurePosixPath(name).parent
                for module, members in _RELATIVE_IMPORT.findall((folder / name).read_text("utf-8", "replace")):
                    imported = [module] if module else re.findall(r"\w+", members)
                    waiting += [str(package / other.replace(".", "/")) for other in imported]
    return found


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
