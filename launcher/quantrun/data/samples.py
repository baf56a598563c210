"""Choosing the calibration samples. The choice depends on the data, tokenizer and seed, and on nothing else."""

import hashlib
import heapq
import random
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from quantrun.data.records import data_path, is_running_text, read_texts
from quantrun.errors import Refusal
from quantrun.job import DataSection

Tokens = list[int]
Record = str | Tokens
# Samples by their number, which is the same on any layout.
Batch = dict[int, Tokens]

# A first guess, for sizing passages. A wrong one costs another reading of the file.
_CHARACTERS_PER_TOKEN = 4
# A record is cut to this many characters per wanted token before it is kept or tokenized.
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Samples:
    sequences: list[Tokens]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def digest(self) -> str:
        hashed = hashlib.sha256()
        for sequence in self.sequences:
            hashed.update(array("q", [len(sequence), *sequence]))
        return hashed.hexdigest()


def choose_samples(data: DataSection, seq_len: int, tokenizer: Any) -> Samples:
    """A sample per record, or running text cut into samples of `seq_len`. Fewer if the file runs out."""

    def encode(text: str) -> Tokens:
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    bos = tokenizer.bos_token_id
    start = [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []
    room = seq_len - len(start)
    if is_running_text(data_path(data)):
        stream = _running_tokens(data, room, encode)
        bodies = [stream[offset : offset + room] for offset in range(0, len(stream), room)]
    else:
        records = (record[: seq_len * _MOST_CHARACTERS_PER_TOKEN] for record in read_texts(data, seq_len))
        drawn = [record for _, record in sorted(_draw(records, data.samples, data.seed))]
        if ready := [record[:seq_len] for record in drawn if isinstance(record, list)]:
            return Samples(ready)
        encoded = [encode(str(text)) for text in drawn]
        # Text that was rendered by a chat template brings its own BOS.
        bodies = [(ids[1:] if start and ids[:1] == start else ids)[:room] for ids in encoded]
    sequences = [start + body for body in bodies if body]
    if not sequences:
        raise Refusal(f"the model's tokenizer finds no tokens in {data_path(data)}.")
    return Samples(sequences)


def _draw(texts: Iterable[Record], count: int, seed: int) -> list[tuple[int, Record]]:
    """`count` of (position, text) in random order, holding no more than that many. More extends fewer."""
    generator = random.Random(seed)
    ranked = ((generator.random(), position, text) for position, text in enumerate(texts))
    return [(position, text) for _, position, text in heapq.nsmallest(count, ranked)]


def _running_tokens(data: DataSection, room: int, encode: Callable[[str], Tokens]) -> Tokens:
    """Randomly chosen passages, joined in the file's order, with enough tokens for all samples."""
    wanted = data.samples * room
    passages: dict[int, Tokens] = {}
    found = 0
    count = 4 * data.samples
    while True:
        drawn = _draw(read_texts(data, room * _CHARACTERS_PER_TOKEN), count, data.seed)
        for position, text in drawn[len(passages) :]:
            if found >= wanted:
                break
            passages[position] = encode(str(text))
            found += len(passages[position])
        if found >= wanted or len(drawn) < count:
            return [token for position in sorted(passages) for token in passages[position]][:wanted]
        count *= 4


def replica_batches(samples: Samples, batch_size: int, replica: int, replicas: int) -> list[Batch]:
    """One data-parallel replica's batches, longest first so that a lack of memory shows at once."""
    share = sorted(enumerate(samples.sequences), key=lambda numbered: -len(numbered[1]))[replica::replicas]
    return [dict(share[start : start + batch_size]) for start in range(0, len(share), batch_size)]
