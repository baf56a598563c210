"""What a config says of its tokenizer, read from the tokenizer's files for a source that has no such config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from quantrun.errors import Refusal
from quantrun.json_object import read_json_object


class Vocabulary(NamedTuple):
    size: int | None = None
    bos: int | None = None
    eos: int | None = None
    ids: Mapping[str, int] = {}


def read_vocabulary(folder: Path) -> Vocabulary:
    """A SentencePiece model alone does not show its size here."""

    def document(name: str) -> dict[str, Any]:
        return read_json_object(folder / name) if (folder / name).exists() else {}

    try:
        backend, config = document("tokenizer.json"), document("special_tokens_map.json")
        config |= document("tokenizer_config.json")
        plain = backend.get("model", {}).get("vocab") or document("vocab.json")
        ids = dict(plain) if isinstance(plain, dict) else {piece: number for number, (piece, _) in enumerate(plain)}
        ids |= {token["content"]: int(number) for number, token in config.get("added_tokens_decoder", {}).items()}
        ids |= {token["content"]: token["id"] for token in backend.get("added_tokens", ())}
        tokens = (config.get(f"{kind}_token") for kind in ("bos", "eos"))
        bos, eos = (ids.get(token["content"] if isinstance(token, dict) else token) for token in tokens)
        return Vocabulary(max(ids.values()) + 1 if plain else None, bos, eos, ids)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise Refusal(f"the tokenizer files in {folder} are damaged.") from None
