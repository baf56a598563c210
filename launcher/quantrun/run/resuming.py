"""Finding what the journal already holds of a job."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from quantrun.algorithms import Candidate
from quantrun.engine.collectives import World
from quantrun.families import GroupId
from quantrun.journal import Journal
from quantrun.quantized import LinearRecord

log = logging.getLogger(__name__)


class Survey(NamedTuple):
    # The same on all ranks: for each entry that is still to be made, the candidates that lack it.
    missing: dict[GroupId, list[str]]
    # This rank's share of the intact entries: their records, by candidate and entry.
    found: dict[tuple[str, GroupId], dict[str, LinearRecord]]


def survey_journal(journal: Journal, candidates: Sequence[Candidate], layers: int, world: World) -> Survey:
    """The ranks share the reading. Smoothing ties a layer's entries together, so it is kept whole or not at all."""
    units: dict[tuple[str, int], list[GroupId]] = {}
    for candidate in candidates:
        for entry in candidate.entries(layers):
            units.setdefault((candidate.name, entry.layer), []).append(entry)

    found, own_missing = {}, []
    for (name, layer), entries in list(units.items())[world.rank :: world.size]:
        intact = {(name, entry): solved.records for entry in entries if (solved := journal.find(name, entry))}
        if len(intact) == len(entries):
            found.update(intact)
            continue
        own_missing.append((name, layer))
        for entry in entries:
            journal.path(name, entry).unlink(missing_ok=True)

    unfinished = sorted(unit for of_rank in world.share(own_missing) for unit in of_rank)
    if len(unfinished) < len(units):
        log.info("Continuing: the journal holds %d of %d layers.", len(units) - len(unfinished), len(units))
    missing: dict[GroupId, list[str]] = {}
    for name, layer in unfinished:
        for entry in units[name, layer]:
            missing.setdefault(entry, []).append(name)
    return Survey(dict(sorted(missing.items())), found)
