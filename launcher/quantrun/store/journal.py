"""The journal: the result of each solved fused group, stored independently of checkpoint format and rank layout.

It has an entry for each group of each candidate, which is one way to quantize the model. docs/output.md describes the
files.
"""

import hashlib
import json
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from quantrun.config.values import VERSIONS, check_version
from quantrun.errors import Refusal, RunFailure
from quantrun.quant.algorithms import Candidate, GroupId
from quantrun.quant.schemes import NumberFormat, Scheme, with_weights
from quantrun.quant.tensors import LinearRecord, QuantizedLinear, SolvedGroup, pack_offset, unpack_nibbles
from quantrun.store.files import read_json_object, whole_file, write_json
from quantrun.store.inventory import remove_named
from quantrun.store.paths import ENTRY_FILES, JOURNAL_FILES


@dataclass(frozen=True)
class Journal:
    """A folder with a manifest that identifies the job, and a subfolder of entries for each candidate."""

    folder: Path

    @property
    def _manifest(self) -> Path:
        return self.folder / "manifest.json"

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
            manifest = read_json_object(self._manifest)
        except Refusal:
            return ["manifest, which is damaged"]
        if manifest.get("version") != VERSIONS["journal"]:
            return ["journal version"]
        stored = _with_scheme_names(manifest).get("identity", {})
        return [key for key, value in json.loads(json.dumps(identity)).items() if stored.get(key) != value]

    def identity(self) -> dict[str, Any]:
        manifest = read_json_object(self._manifest)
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
            manifest = _with_scheme_names(read_json_object(self._manifest))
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
            manifest = _with_scheme_names(read_json_object(self._manifest))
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
                entries = [entry for old in olds if (entry := self.find(candidate.name, old))]
                if len(entries) == len(olds):
                    linears, records = (
                        {k: v for e in entries for k, v in getattr(e, part).items()} for part in ("linears", "records")
                    )
                    self.write(candidate.name, new, SolvedGroup(linears, records))
            recipes = {new: candidate.recipes[olds[0]] for new, olds in sorted(members.items())}
            description.update(Candidate(candidate.name, recipes, candidate.kv_cache).describe())
        if replaced:
            write_json(self._manifest, manifest)
        for file in replaced:
            file.unlink(missing_ok=True)

    def adopt(self, mix: Candidate, sources: Mapping[GroupId, str]) -> None:
        """Assemble the tuned candidate `mix` by linking each entry from the candidate that `sources` names for it."""
        remove_named(self.folder / mix.name, ENTRY_FILES)
        (self.folder / mix.name).mkdir(exist_ok=True)
        for entry, source in sources.items():
            try:
                self.path(mix.name, entry).hardlink_to(self.path(source, entry))
            except OSError:  # Not every file system has links.
                shutil.copy2(self.path(source, entry), self.path(mix.name, entry))
        write_json(self._manifest, {**read_json_object(self._manifest), "tuned": {mix.name: mix.describe()}})

    def stamp(self, candidate: str) -> str:
        """Return a digest that changes whenever one of the candidate's entries is written."""
        files = sorted((self.folder / candidate).glob("*.safetensors"))
        described = [self.identity(), [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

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
        return computed_in

    def write(self, candidate: str, group: GroupId, solved: SolvedGroup) -> None:
        tensors = {
            f"{name}:{part}": tensor
            for name, linear in solved.linears.items()
            for part, tensor in _stored_parts(linear).items()
        }
        tensors |= {path: tensor.to("cpu", copy=True) for path, tensor in solved.tensors.items()}
        records = {name: asdict(record) for name, record in solved.records.items()}
        # One key, because safetensors writes several in a random order.
        metadata = {"quantrun": json.dumps({"records": records, "crc32": checksum_of(tensors, records)})}
        path = self.path(candidate, group)
        path.parent.mkdir(exist_ok=True)
        with whole_file(path) as file:
            file.write(save(tensors, metadata))

    def read(self, candidate: str, group: GroupId) -> SolvedGroup:
        """Return an entry, or raise RunFailure if it is missing or fails its checksum."""
        path = self.path(candidate, group)
        try:
            with safe_open(path, "pt", backend="pread") as opened:
                names = opened.keys()
                tensors = {name: opened.get_tensor(name) for name in names}
                entry = json.loads(opened.metadata()["quantrun"])
            intact = entry["crc32"] == checksum_of(tensors, entry["records"])
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise _damaged(path)
        return SolvedGroup(
            linears={name: _from_parts(name, tensors) for name in entry["records"] if f"{name}:scale" in tensors},
            tensors={name: tensor for name, tensor in tensors.items() if ":" not in name},
            records={
                name: LinearRecord(**{**record, "fallbacks": tuple(record["fallbacks"])})
                for name, record in entry["records"].items()
            },
        )

    def tensor_shapes(self, candidate: str, group: GroupId) -> dict[str, tuple[int, ...]]:
        """Return the shapes of an entry's `SolvedGroup.tensors`, reading only the file's header."""
        with self._opened(candidate, group) as opened:
            names = opened.keys()
            return {name: tuple(opened.get_slice(name).get_shape()) for name in names if ":" not in name}

    def scales(self, candidate: str, group: GroupId) -> dict[str, torch.Tensor]:
        """Return each linear's block scales, without reading its codes or verifying the entry's checksum."""
        with self._opened(candidate, group) as opened:
            names = opened.keys()
            return {name.removesuffix(":scale"): opened.get_tensor(name) for name in names if name.endswith(":scale")}

    @contextmanager
    def _opened(self, candidate: str, group: GroupId) -> Iterator[Any]:
        try:
            with safe_open(self.path(candidate, group), "pt", backend="pread") as opened:
                yield opened
        except (OSError, SafetensorError):
            raise _damaged(self.path(candidate, group)) from None

    def find(self, candidate: str, group: GroupId) -> SolvedGroup | None:
        """Return an entry, or None if it is missing or damaged."""
        try:
            return self.read(candidate, group)
        except RunFailure:
            return None

    def path(self, candidate: str, group: GroupId) -> Path:
        return self.folder / candidate / f"{group.layer:04d}.{group.group}.safetensors"


def _with_scheme_names(manifest: dict[str, Any]) -> dict[str, Any]:
    """Migrate a manifest of the first release, which stored a scheme's number formats without its name."""
    with suppress(KeyError, TypeError, AttributeError):  # The caller finds what is damaged.
        for candidate in (*manifest["identity"]["recipes"].values(), *manifest.get("tuned", {}).values()):
            for scheme in (recipe["scheme"] for recipe in candidate["recipes"] if "name" not in recipe["scheme"]):
                weights, activations = (
                    part and NumberFormat(**part) for part in (scheme["weights"], scheme["activations"])
                )
                # Only these three schemes have options in such a manifest.
                varied = "block_fp8" if weights.granularity == "block" else "w4a8" if activations else "int4"
                scheme["name"] = with_weights(Scheme(varied, weights, activations), weights).name
    return manifest


def _damaged(path: Path) -> RunFailure:
    return RunFailure(f"the journal entry {path} is missing or damaged. Run the job again to redo it.")


def _stored_parts(linear: QuantizedLinear) -> dict[str, torch.Tensor]:
    """Return a linear's tensors as they are stored: on the CPU, with codes that fit 4 bits packed two to a byte."""
    parts = {field.name: getattr(linear, field.name) for field in fields(linear)}
    codes = linear.codes
    if codes.dtype == torch.int8 and codes.shape[1] % 2 == 0 and codes.min() >= -8 and codes.max() <= 7:
        parts["nibbles"] = pack_offset(parts.pop("codes"), 4)
    # Copies, because safetensors refuses tensors that share memory, as the parts of a fused group do.
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in parts.items()
        if tensor is not None
    }


def _from_parts(linear: str, tensors: dict[str, torch.Tensor]) -> QuantizedLinear:
    parts = {key.partition(":")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{linear}:")}
    if (nibbles := parts.pop("nibbles", None)) is not None:
        parts["codes"] = unpack_nibbles(nibbles)
    return QuantizedLinear(**parts)


def checksum_of(tensors: dict[str, torch.Tensor], records: dict[str, Any]) -> int:
    """Return the CRC-32 of the records and of each tensor's name, dtype, shape and bytes."""
    checksum = zlib.crc32(json.dumps(records).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
