"""The job: every setting of a run, typed and closed."""

import codecs
import unicodedata
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)

from quantrun.algorithms import ALGORITHMS
from quantrun.errors import suggest

FORMATS = ("hf",)
MAX_RANKS = 65_536


def _printable(text: str) -> str:
    if any(unicodedata.category(character) == "Cc" for character in text):
        raise ValueError("it holds a control character")
    return text


def _known_algorithm(name: str) -> str:
    if name not in ALGORITHMS:
        raise ValueError(f"there is no such algorithm. {suggest(name, ALGORITHMS)}")
    return name


def _known_format(name: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"there is no such format. {suggest(name, FORMATS)}")
    return name


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("there is no such text encoding") from None
    return codecs.lookup(name).name


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _comma_separated(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _without_repeats(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


_AnyCase = BeforeValidator(_lower_case)
Text = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_printable)]
Count = Annotated[int, Field(ge=1, le=2**24)]
RankCount = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], _AnyCase]
AlgorithmName = Annotated[str, _AnyCase, AfterValidator(_known_algorithm)]
FormatName = Annotated[str, _AnyCase, AfterValidator(_known_format)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class ModelSection(Section):
    source: Text
    revision: Text | None = None
    subfolder: Text | None = None
    cache_dir: Text | None = None
    offline: bool = False
    trust_remote_code: bool = False
    dtype: Dtype = "auto"


class QuantizationSection(Section):
    algorithm: AlgorithmName = "fp8"
    group_size: Count | None = None
    damping: Annotated[float, Field(ge=0, le=10)] | None = None
    scale_search: bool | None = None
    activation_order: bool | None = None


class DataSection(Section):
    source: Text | None = None
    column: Text | None = None
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    samples: Count = 512
    seq_len: Annotated[Count, Field(ge=2)] | None = None
    batch_size: Count = 4
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0


class ParallelSection(Section):
    tp: RankCount = 1
    pp: RankCount = 1
    dp: RankCount | None = None
    first_stage_layers: Count | None = None
    last_stage_layers: Count | None = None
    timeout_minutes: Count = 60


class EngineSection(Section):
    device: Annotated[Literal["auto", "cuda", "cpu"], _AnyCase] = "auto"
    compute_dtype: Dtype = "auto"
    window: Count | None = None
    boundary_memory: Annotated[ByteSize, Field(ge=0)] | None = None
    spill_dir: Text | None = None


class OutputSection(Section):
    dir: Text
    formats: Annotated[
        tuple[FormatName, ...],
        Field(min_length=1),
        BeforeValidator(_comma_separated),
        AfterValidator(_without_repeats),
    ] = ("hf",)
    shard_size: Annotated[ByteSize, Field(ge=1)] = ByteSize(5 * 10**9)
    overwrite: bool = False


# `model: org/name` is short for `model: {source: org/name}`.
MAIN_KEYS = {"model": "source", "quantization": "algorithm", "data": "source", "output": "dir"}


def expand_sections(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell out short sections, and read a section or a key left empty as not given."""
    expanded: dict[str, Any] = {}
    known = job_keys()
    for name, section in settings.items():
        if isinstance(section, dict):
            expanded[name] = {
                key: value for key, value in section.items() if value is not None or f"{name}.{key}" not in known
            }
        elif name in MAIN_KEYS and isinstance(section, str):
            expanded[name] = {MAIN_KEYS[name]: section}
        elif section is not None or name not in Job.model_fields:
            expanded[name] = section
    return expanded


class Job(Section):
    model: ModelSection
    quantization: QuantizationSection = QuantizationSection()
    data: DataSection = DataSection()
    parallel: ParallelSection = ParallelSection()
    engine: EngineSection = EngineSection()
    output: OutputSection

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, settings: Any) -> Any:
        return expand_sections(settings) if isinstance(settings, dict) else settings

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
