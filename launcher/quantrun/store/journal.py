"""The journal: the result of each solved fused group, stored in one form for all checkpoint formats and rank layouts.

It has an entry for each group of each candidate, which is one way to quantize the model. docs/output.md describes the
files.
"""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from quantrun.config.values import VERSIONS, check_version
from quantrun.errors import Refusal, RunFailure
from quantrun.quant.algorithms import Candidate, GroupId, as_in_manifest
from quantrun.quant.schemes import NumberFormat, Scheme, with_weights
from quantrun.quant.tensors import SolvedGroup
from quantrun.store.entries import DAMAGE, EntryFile, is_of_weight, write_entries
from quantrun.store.files import read_json_object, write_json
from quantrun.store.inventory import remove_named
from quantrun.store.paths import JOURNAL_FILES

Value = TypeVar("Value")

# Neighbouring experts are in the files of different ranks, so a reader takes many in turn.
_OPEN_FILES = 128
# Entries are gathered into a file until it has this size, and so many files may wait to be written.
_FILE_BYTES, _WAITING_FILES = 2**29, 2


class Journal:
    """A folder with a manifest that identifies the job, and a subfolder of entries for each candidate."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open = lru_cache(_OPEN_FILES)(EntryFile)
        # The file of each entry that has been looked for, by candidate and entry.
        self._files: dict[tuple[str, GroupId], Path] = {}
        # For a tuned mix, by its name and entry: the candidate that holds that entry.
        self._lenders: dict[tuple[str, GroupId], str] | None = None

    @property
    def _manifest(self) -> Path:
        return self.folder / "manifest.json"

    def _read_manifest(self) -> dict[str, Any]:
        """Return the manifest as this release would have written it. The files of version 1 are read as they are."""
        manifest = read_json_object(self._manifest)
        return _with_scheme_names({**manifest, "version": 2}) if manifest.get("version") == 1 else manifest

    def exists(self) -> bool:
        return self._manifest.exists()

    @property
    def activations(self) -> Path:
        return self.folder / "activations"

    def differences(self, identity: dict[str, Any]) -> list[str] | None:
        """List the ways in which the job that wrote the entries differs from this one, or return None without entries.

        `identity` holds everything that decides the entries' values.
        """
        if not self._manifest.exists() or not any(self.folder.glob("*/*.safetensors")):
            return None
        try:
            manifest = self._read_manifest()
        except Refusal:
            return ["manifest, which is damaged"]
        if manifest.get("version") != VERSIONS["journal"]:
            return ["journal version"]
        stored = manifest.get("identity", {})
        # The first release had no such setting. Its layers are valid with it and without.
        unknown = () if "negative_scales" in json.dumps(stored) else ("negative_scales",)
        given = json.loads(json.dumps(identity), object_pairs_hook=lambda p: {k: v for k, v in p if k not in unknown})
        return [key for key, value in given.items() if stored.get(key) != value]

    def identity(self) -> dict[str, Any]:
        manifest = self._read_manifest()
        check_version(manifest.get("version"), "journal", self.folder)
        identity: dict[str, Any] = manifest.get("identity", {})
        return identity

    def inputs(self) -> dict[str, Any]:
        """Return the latest run's `tokenizer` and `data` digests, and its model's `traits`."""
        inputs: dict[str, Any] = read_json_object(self._manifest).get("inputs", {})
        return inputs

    def candidates(self) -> list[Candidate]:
        """Return the candidates as they were solved, whatever the current defaults. A tuned job has only its mix."""
        try:
            manifest = self._read_manifest()
            check_version(manifest.get("version"), "journal", self.folder)
            described = manifest.get("tuned", manifest["identity"]["recipes"])
            return [Candidate.from_description(*stored) for stored in described.items()]
        except (KeyError, TypeError, ValueError, AttributeError):
            raise Refusal(f"{self._manifest} is damaged. Run the job again with --overwrite.") from None

    def regroup(self, current_name: Callable[[int, str], str]) -> None:
        """Migrate a journal of the first release to the groups that `current_name` gives for a layer and a name.

        For most model types, that release named each group after its first linear, and fused fewer of them. The new
        entries are written before the manifest names them, so a migration that is cut short is done again.
        """
        try:
            manifest = self._read_manifest()
            described = [*manifest["identity"]["recipes"].items(), *manifest.get("tuned", {}).items()]
            candidates = [Candidate.from_description(*stored) for stored in described]
        except (
            Refusal,
            KeyError,
            TypeError,
            ValueError,
            AttributeError,
        ):  # The caller finds what is missing or damaged.
            return
        if manifest.get("version") != VERSIONS["journal"] or "traits" in manifest.get("inputs", {}):
            return
        replaced = []
        for candidate, (_, description) in zip(candidates, described, strict=True):
            members: dict[GroupId, list[GroupId]] = {}
            for old in candidate.recipes:
                name = current_name(*old) if old.group.startswith("of-") else old.group
                members.setdefault(old._replace(group=name), []).append(old)
            for new, olds in ((new, olds) for new, olds in members.items() if olds != [new]):
                replaced += [self.path(candidate.name, old) for old in olds if old != new]
                entries = [entry for old in olds if (entry := self.find(candidate.name, old, packed=True))]
                if len(entries) == len(olds):
                    linears, records = (
                        {k: v for e in entries for k, v in getattr(e, part).items()} for part in ("linears", "records")
                    )
                    self.write(candidate.name, {new: SolvedGroup(linears, records)})
            recipes = {new: candidate.recipes[olds[0]] for new, olds in sorted(members.items())}
            description.update(Candidate(candidate.name, recipes, candidate.kv_cache).describe())
        if replaced:
            write_json(self._manifest, manifest)
        for file in replaced:
            file.unlink(missing_ok=True)

    def adopt(self, mix: Candidate, sources: Mapping[GroupId, str]) -> None:
        """Make `mix` the tuned result. Its entries are those of the candidates that `sources` names."""
        lent = defaultdict[str, list[str]](list)
        for (layer, group), source in sources.items():
            lent[source].append(f"{layer}.{group}")
        write_json(self._manifest, {**self._read_manifest(), "tuned": {mix.name: mix.describe()}, "tuned_from": lent})
        self._forget()

    def stamp(self, candidate: str) -> str:
        """Return a digest that changes whenever one of the candidate's entries is written, or is taken from another."""
        lent = {f"{entry}": lender for (mix, entry), lender in self._tuned_from().items() if mix == candidate}
        files = sorted(
            file for name in {candidate, *lent.values()} for file in (self.folder / name).glob("*.safetensors")
        )
        described = [self.identity(), [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]]
        return hashlib.sha256(json.dumps([*described, lent]).encode()).hexdigest()

    def start(
        self, identity: dict[str, Any], compute_dtype: str, inputs: dict[str, Any], keep_entries: bool
    ) -> list[str]:
        """Write the manifest for a new run, and remove the existing entries unless `keep_entries` is set.

        Returns the compute dtypes of all the runs that have added to this journal, this one included.
        """
        earlier = read_json_object(self._manifest).get("computed_in", []) if keep_entries else []
        if not keep_entries:
            remove_named(self.folder, JOURNAL_FILES)
        self.folder.mkdir(exist_ok=True)
        computed_in = sorted({*earlier, compute_dtype})
        manifest = {"identity": identity, "computed_in": computed_in, "inputs": inputs}
        write_json(self._manifest, {"version": VERSIONS["journal"], **manifest})
        self._forget()
        return computed_in

    def write(self, candidate: str, entries: Mapping[GroupId, SolvedGroup]) -> None:
        """Write some of a layer's entries as one file."""
        path = self.path(candidate, next(iter(entries)))
        path.parent.mkdir(exist_ok=True)
        write_entries(path, {entry.group: solved for entry, solved in entries.items()})
        self._forget()

    def remove_layer(self, candidate: str, layer: int) -> None:
        for file in self._layer_files(candidate, layer):
            file.unlink(missing_ok=True)
        self._forget()

    def read(self, candidate: str, group: GroupId, packed: bool = False) -> SolvedGroup:
        """Return an entry, or raise RunFailure if it is missing or damaged. With `packed`, codes stay as stored."""
        solved = self._from_file(candidate, group, EntryFile.read)
        return solved if packed else replace(solved, linears={n: each.unpacked() for n, each in solved.linears.items()})

    def small_tensors(self, candidate: str, group: GroupId) -> dict[str, torch.Tensor]:
        """Read all of an entry but its weights: its `SolvedGroup.tensors`, and its inputs' parts as `linear:part`."""
        return self._from_file(candidate, group, lambda file, name: file.checked(name, lambda n: not is_of_weight(n)))

    def tensor_shapes(self, candidate: str, group: GroupId) -> dict[str, tuple[int, ...]]:
        """Return the shapes of an entry's `SolvedGroup.tensors`, reading only the file's header."""
        return self._from_file(candidate, group, EntryFile.shapes)

    def scales(self, candidate: str, group: GroupId) -> dict[str, torch.Tensor]:
        """Return each linear's block scales, without reading its codes or verifying the entry's checksum."""
        return self._from_file(candidate, group, EntryFile.scales)

    def find(self, candidate: str, group: GroupId, packed: bool = False) -> SolvedGroup | None:
        """Return an entry, or None if it is missing or damaged."""
        try:
            return self.read(candidate, group, packed)
        except RunFailure:
            return None

    def path(self, candidate: str, group: GroupId) -> Path:
        """Return the path of a file whose first entry is this one."""
        return self.folder / candidate / f"{group.layer:04d}.{group.group}.safetensors"

    def file_of(self, candidate: str, group: GroupId) -> Path | None:
        """Return the file that holds an entry, or None if no readable one does."""
        candidate = self._tuned_from().get((candidate, group), candidate)
        if known := self._files.get((candidate, group)):
            return known
        if (path := self.path(candidate, group)).exists():
            return path
        found: dict[tuple[str, GroupId], Path] = {}
        for file in self._layer_files(candidate, group.layer):
            with suppress(*DAMAGE):
                found |= {(candidate, group._replace(group=name)): file for name in self._open(file).groups}
        self._files.update(found)
        return found.get((candidate, group))

    def _from_file(self, candidate: str, group: GroupId, read: Callable[[EntryFile, str], Value]) -> Value:
        if file := self.file_of(candidate, group):
            with suppress(*DAMAGE):
                return read(self._open(file), group.group)
        place = file or f"{group.group} of layer {group.layer} in {self.folder / candidate}"
        raise RunFailure(f"the journal entry {place} is missing or damaged. Run the job again to redo it.")

    def _layer_files(self, candidate: str, layer: int) -> list[Path]:
        return sorted((self.folder / candidate).glob(f"{layer:04d}.*.safetensors"))

    def _tuned_from(self) -> dict[tuple[str, GroupId], str]:
        if (lenders := self._lenders) is None:
            manifest = self._read_manifest() if self.exists() else {}
            lenders = self._lenders = {
                (mix, GroupId(int(layer), group)): source
                for mix in manifest.get("tuned", ())
                for source, entries in manifest.get("tuned_from", {}).items()
                for layer, group in (entry.split(".") for entry in entries)
            }
        return lenders

    def _forget(self) -> None:
        self._open.cache_clear()
        self._files, self._lenders = {}, None


class JournalWriter:
    """Writes entries in a thread, while the device goes on to the next ones.

    A write that fails raises its error in a later call. Nothing counts as saved before `wait` has returned.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, self._thread = journal, ThreadPoolExecutor(1, "journal")
        self._gathered = defaultdict[str, dict[GroupId, SolvedGroup]](dict)
        self._gathered_bytes = 0
        self._writes = deque[Future[None]]()

    def add(self, candidate: str, entries: Mapping[GroupId, SolvedGroup]) -> None:
        """Add entries to the candidate's next file. All since the last `end_files` must be of one layer."""
        self._gathered[candidate] |= entries
        self._gathered_bytes += sum(
            each.codes.nbytes for solved in entries.values() for each in solved.linears.values()
        )
        if self._gathered_bytes >= _FILE_BYTES:
            self.end_files()

    def end_files(self) -> None:
        """Start writing what has been added. It waits if the disk is far behind."""
        for candidate in list(self._gathered):
            while self._writes and (self._writes[0].done() or len(self._writes) >= _WAITING_FILES):
                self._writes.popleft().result()
            self._writes.append(self._thread.submit(self._journal.write, candidate, self._gathered.pop(candidate)))
        self._gathered_bytes = 0

    def wait(self) -> None:
        """Return once all that has been added is on disk."""
        self.end_files()
        while self._writes:
            self._writes.popleft().result()

    def close(self) -> None:
        """Finish the files that are on their way, and end the thread."""
        self._thread.shutdown()


def _with_scheme_names(manifest: dict[str, Any]) -> dict[str, Any]:
    """Migrate a manifest of the first release, which stored a scheme's number formats without its name.

    Its block_fp8 gains the dynamic inputs that servers need, which change no code or scale.
    """
    with suppress(KeyError, TypeError, AttributeError):  # The caller finds what is damaged.
        for candidate in (*manifest["identity"]["recipes"].values(), *manifest.get("tuned", {}).values()):
            for scheme in (recipe["scheme"] for recipe in candidate["recipes"] if "name" not in recipe["scheme"]):
                weights, activations = (
                    part and NumberFormat(**part) for part in (scheme["weights"], scheme["activations"])
                )
                # Only these three schemes have options in such a manifest.
                varied = "block_fp8" if weights.granularity == "block" else "w4a8" if activations else "int4"
                scheme.update(as_in_manifest(asdict(with_weights(Scheme(varied, weights, activations), weights))))
    return manifest
