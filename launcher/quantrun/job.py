"""The job: every setting of a run, typed and closed."""

import codecs
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from quantrun.algorithms import ALGORITHMS, METHODS
from quantrun.errors import suggest
from quantrun.formats import FORMATS
from quantrun.redaction import holds_secret
from quantrun.schemes import KV_CACHE_FORMATS, SCHEMES
from quantrun.trtllm_names import TRTLLM_DECODERS
from quantrun.versions import without_header

MAX_RANKS = 65_536
RECORD_SHAPES = ("text", "alpaca", "messages", "sharegpt", "prompt_completion", "input_ids", "images")
_BITS = (2, 3, 4, 8)
_DECODER_TYPES = sorted({*TRTLLM_DECODERS, *TRTLLM_DECODERS.values()})


def _printable(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("it holds a control character")
    if holds_secret(text):
        raise ValueError("it holds a token or password, which would be written down. Keep those in the environment")
    return text


@dataclass(frozen=True, eq=False)
class _OneOf:
    """A name from a table, which the JSON Schema lists too."""

    noun: str
    table: Collection[str]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"enum": list(self.table)}

    def _check(self, name: str) -> str:
        if name not in self.table:
            raise ValueError(f"there is no such {self.noun}. {suggest(name, self.table)}")
        return name


def _known_home(path: str) -> str:
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ValueError("it starts with ~ and no known user") from None
    return path


def _valid_pattern(pattern: str) -> str:
    try:
        re.compile(pattern.removeprefix("re:") if pattern.startswith("re:") else "")
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return pattern


def _valid_group_size(size: int | str) -> int | str:
    if size in ("channel", "-1", -1):
        return "channel"
    if not re.fullmatch("[1-9][0-9]{0,8}", str(size)):
        raise ValueError("it should be a positive whole number, or 'channel'")
    return int(size)


def _valid_bits(bits: int) -> int:
    if bits not in _BITS:
        raise ValueError("it should be 2, 3, 4 or 8")
    return bits


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("there is no such text encoding") from None
    return codecs.lookup(name).name


def _with_unit(duration: Any) -> Any:
    """A bare number would be minutes to some and seconds to others."""
    parts = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(s|m|min|h)", str(duration).strip().lower())
    if not parts or not float(parts[1]):
        raise ValueError("it should be a time with its unit, such as 90s, 10m or 1h")
    return f"{parts[1]}{parts[2][0]}"


def _valid_increase(increase: Any) -> Any:
    parts = re.fullmatch(r"(\d*\.?\d+(?:e-?\d{1,2})?) *(%?)", str(increase).strip().lower()[:40])
    if not parts or not float(parts[1]):
        raise ValueError("it should be a positive share such as 2%, or points of perplexity such as 0.5")
    return parts[1] + parts[2]


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _comma_separated(value: Any) -> Any:
    """Lists may be given as `a,b`. A regular expression keeps its commas."""
    if not isinstance(value, str | list | tuple):
        return value
    items: list[Any] = []
    for item in [value] if isinstance(value, str) else value:
        splits = isinstance(item, str) and not item.startswith("re:")
        items += [part.strip() for part in item.split(",")] if splits else [item]
    return items


def _without_repeats(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


_AnyCase = BeforeValidator(_lower_case)
Text = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_printable)]
PathText = Annotated[Text, AfterValidator(_known_home)]
Count = Annotated[int, Field(ge=1, le=2**24)]
RankCount = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Minutes = Annotated[float, Field(gt=0, le=2**24)]
Duration = Annotated[str, BeforeValidator(_with_unit), WithJsonSchema({"type": "string", "pattern": "(s|m|min|h)$"})]
Bits = Annotated[int, AfterValidator(_valid_bits), WithJsonSchema({"enum": list(_BITS)})]
GroupSize = Annotated[
    Any,
    _AnyCase,
    AfterValidator(_valid_group_size),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["channel", -1]}]}),
]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], _AnyCase]
AlgorithmName = Annotated[str, _AnyCase, _OneOf("algorithm", ALGORITHMS)]
FormatName = Annotated[str, _AnyCase, _OneOf("format", FORMATS)]
Pattern = Annotated[Text, AfterValidator(_valid_pattern)]
_Item = TypeVar("_Item")
ListOf = Annotated[tuple[_Item, ...], BeforeValidator(_comma_separated), AfterValidator(_without_repeats)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class ModelSection(Section):
    source: PathText
    revision: Text | None = None
    subfolder: Text | None = None
    cache_dir: PathText | None = None
    offline: bool = False
    trust_remote_code: bool = False
    dtype: Dtype = "auto"
    tokenizer: PathText | None = None
    legacy_ckpt: bool = False


class RecipeSettings(Section):
    """A key left at None takes the algorithm's default."""

    scheme: Annotated[str, _AnyCase, _OneOf("scheme", SCHEMES)] | None = None
    method: Annotated[str, _AnyCase, _OneOf("method", METHODS)] | None = None
    bits: Bits | None = None
    symmetric: bool | None = None
    group_size: GroupSize | None = None
    scale_search: bool | None = None
    damping: Annotated[float, Field(ge=0, le=10)] | None = None
    activation_order: bool | None = None
    alpha: Annotated[float, Field(ge=0, le=1)] | None = None


class Override(RecipeSettings):
    match: Annotated[ListOf[Pattern], Field(min_length=1)]
    algorithm: AlgorithmName | None = None


class QuantizationSection(RecipeSettings):
    algorithm: Annotated[ListOf[AlgorithmName], Field(min_length=1)] | None = None
    kv_cache: Annotated[str, _AnyCase, _OneOf("KV cache format", KV_CACHE_FORMATS)] | None = None
    ignore: ListOf[Pattern] = ()
    overrides: tuple[Override, ...] = ()
    propagate: bool = False


class DataSource(Section):
    source: PathText | None = None
    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    shape: Annotated[str, _AnyCase, _OneOf("record shape", RECORD_SHAPES)] | None = None
    column: Text | None = None
    image_column: Text | None = None
    prompt: Text | None = None
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    packing: bool | None = None


class MixPart(DataSource):
    source: PathText
    weight: Annotated[float, Field(gt=0, le=10**9)] = 1

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, part: Any) -> Any:
        return {"source": part} if isinstance(part, str) else part


class DataSection(DataSource):
    mix: Annotated[tuple[MixPart, ...], BeforeValidator(_comma_separated)] = ()
    samples: Count = 512
    seq_len: Annotated[Count, Field(ge=2)] | None = None
    batch_size: Count = 4
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    max_unusable: Annotated[float, Field(ge=0, le=0.9)] = 0.1
    download_seconds: Annotated[float, Field(gt=0, le=3600)] = 20
    image_cache: PathText | None = None

    @model_validator(mode="after")
    def _has_one_kind_of_source(self) -> "DataSection":
        if self.source and self.mix:
            raise ValueError("it has both a source and a mix. Make the source a part of the mix")
        return self


class EvaluationSection(DataSource):
    """Without a source, it takes samples of the job's data that are not calibrated on."""

    enabled: bool | None = None
    samples: Count | None = None
    max_kl: Annotated[float, Field(gt=0, le=100)] | None = None
    max_perplexity_increase: Annotated[str, BeforeValidator(_valid_increase)] | None = None

    @property
    def has_gate(self) -> bool:
        return self.max_kl is not None or self.max_perplexity_increase is not None


class TuneSection(Section):
    enabled: bool = False
    target_bits: Annotated[float, Field(gt=1, le=32)] | None = None
    trials: Annotated[int, Field(ge=2, le=100)] = 8
    wider: ListOf[AlgorithmName] | None = None
    tolerable_loss: Annotated[float, Field(ge=0, lt=1)] | None = None

    @property
    def is_on(self) -> bool:
        return self.enabled or self.target_bits is not None or self.tolerable_loss is not None


class ParallelSection(Section):
    """With none of tp, pp and dp, the planner chooses all three."""

    tp: RankCount | None = None
    pp: RankCount | None = None
    dp: RankCount | None = None
    first_stage_layers: Count | None = None
    last_stage_layers: Count | None = None
    timeout_minutes: Minutes = 60

    @property
    def is_open(self) -> bool:
        return self.tp is None and self.pp is None and self.dp is None


class EngineSection(Section):
    device: Annotated[Literal["auto", "cuda", "cpu"], _AnyCase] = "auto"
    compute_dtype: Dtype = "auto"
    window: Count | None = None
    boundary_memory: Annotated[ByteSize, Field(ge=0)] | None = None
    spill_dir: PathText | None = None
    save_every: Duration = "10m"

    @property
    def save_seconds(self) -> float:
        return float(self.save_every[:-1]) * {"s": 1, "m": 60, "h": 3600}[self.save_every[-1]]


class OutputSection(Section):
    dir: PathText
    formats: Annotated[ListOf[FormatName], Field(min_length=1)] = ("hf",)
    inference_tp: RankCount = 1
    inference_pp: RankCount = 1
    decoder_type: Annotated[str, _AnyCase, _OneOf("decoder type", _DECODER_TYPES)] | None = None
    legacy_kv_scale: bool = False
    nemo_tp: RankCount | None = None
    checkpoint_dir: PathText | None = None
    generate_sample: bool = False
    prompt: Text | None = None
    verify: bool = True
    export: bool = True
    shard_size: Annotated[ByteSize, Field(ge=1)] = ByteSize(5 * 10**9)
    overwrite: bool = False


# `model: org/name` is short for `model: {source: org/name}`.
MAIN_KEYS = {
    "model": "source",
    "quantization": "algorithm",
    "data": "source",
    "evaluation": "source",
    "tune": "enabled",
    "output": "dir",
}


def expand_sections(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell out short sections, and read a section or a key left empty as not given."""
    expanded: dict[str, Any] = {}
    known = job_keys()
    for name, section in without_header(settings, "job file", "the job").items():
        if isinstance(section, dict):
            expanded[name] = {
                key: value for key, value in section.items() if value is not None or f"{name}.{key}" not in known
            }
        elif name in MAIN_KEYS and isinstance(section, str | bool):
            expanded[name] = {MAIN_KEYS[name]: section}
        elif section is not None or name not in Job.model_fields:
            expanded[name] = section
    return expanded


class Job(Section):
    model: ModelSection
    quantization: QuantizationSection = QuantizationSection()
    data: DataSection = DataSection()
    evaluation: EvaluationSection = EvaluationSection()
    tune: TuneSection = TuneSection()
    parallel: ParallelSection = ParallelSection()
    engine: EngineSection = EngineSection()
    output: OutputSection

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, settings: Any) -> Any:
        return expand_sections(settings) if isinstance(settings, dict) else settings

    @property
    def evaluation_data(self) -> DataSection | None:
        """Of an evaluation with a source of its own. Lengths, seed and limits are those of the calibration."""
        own = self.evaluation.model_dump(include=set(DataSource.model_fields))
        return self.data.model_copy(update={**own, "mix": ()}) if self.evaluation.source else None

    def changed(self, **sections: dict[str, Any]) -> "Job":
        """A copy with some keys replaced, as in `job.changed(parallel={"dp": 2})`."""
        settings = self.model_dump()
        for name, keys in sections.items():
            settings[name].update(keys)
        return Job.model_validate(settings)


def job_keys() -> list[str]:
    """Every `section.key` that a job can hold."""
    return [
        f"{name}.{key}"
        for name, section in Job.model_fields.items()
        for key in getattr(section.annotation, "model_fields", ())
    ]
