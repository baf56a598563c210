"""The job: every setting of a run, typed and closed."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    model_validator,
)

from quantrun.config.names import DECODER_TYPES, ENGINES
from quantrun.config.values import (
    AlgorithmName,
    AnyCase,
    Bits,
    Count,
    Dtype,
    Duration,
    FormatName,
    GroupSize,
    ListOf,
    Minutes,
    OneOf,
    PathText,
    Pattern,
    RankCount,
    Section,
    Text,
    as_fraction,
    comma_separated,
    known_encoding,
    valid_increase,
    without_header,
)
from quantrun.quant.algorithms import ALGORITHMS, METHODS, SAME_ALGORITHM, SOURCE_PRECISION
from quantrun.quant.schemes import FP4_MAX, FP8_MAX, KV_CACHE_FORMATS, SCHEMES

RECORD_SHAPES = ("text", "alpaca", "messages", "sharegpt", "prompt_completion", "input_ids", "images")


class ModelSection(Section):
    source: PathText
    name: Text | None = None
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

    scheme: Annotated[str, AnyCase, OneOf("scheme", SCHEMES)] | None = None
    method: Annotated[str, AnyCase, OneOf("method", METHODS)] | None = None
    bits: Bits | None = None
    symmetric: bool | None = None
    group_size: GroupSize | None = None
    scale_search: bool | None = None
    negative_scales: bool | None = None
    damping: Annotated[float, Field(ge=0, le=10)] | None = None
    activation_order: bool | None = None
    alpha: Annotated[float, Field(ge=0, le=1)] | None = None
    duo_scaling: bool | None = None
    # At the upper limit, NVFP4's global scale is 1.
    input_range: Annotated[float, Field(gt=0, le=FP4_MAX * FP8_MAX)] | None = None
    # The upper limit is the ratio of the largest normal value of E4M3 to the least.
    input_headroom: Annotated[float, Field(ge=1, le=FP8_MAX * 2**6)] | None = None


class Override(RecipeSettings):
    match: Annotated[ListOf[Pattern], Field(min_length=1)]
    algorithm: AlgorithmName | None = None


class QuantizationSection(RecipeSettings):
    algorithm: Annotated[ListOf[AlgorithmName], Field(min_length=1)] | None = None
    kv_cache: Annotated[str, AnyCase, OneOf("KV cache format", KV_CACHE_FORMATS)] | None = None
    ignore: ListOf[Pattern] = ()
    overrides: tuple[Override, ...] = ()
    non_experts: Annotated[str, AnyCase, OneOf("algorithm", (*ALGORITHMS, SOURCE_PRECISION))] | None = None
    head: Annotated[str, AnyCase, OneOf("algorithm", (*ALGORITHMS, SAME_ALGORITHM))] | None = None
    propagate: bool = False
    recipe: PathText | None = None


class DataSource(Section):
    source: PathText | None = None
    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    shape: Annotated[str, AnyCase, OneOf("record shape", RECORD_SHAPES)] | None = None
    column: Text | None = None
    image_column: Text | None = None
    prompt: Text | None = None
    encoding: Annotated[Text, AfterValidator(known_encoding)] | None = None
    packing: bool | None = None


class MixPart(DataSource):
    source: PathText
    weight: Annotated[float, Field(gt=0, le=10**9)] = 1

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, part: Any) -> Any:
        return {"source": part} if isinstance(part, str) else part


class DataSection(DataSource):
    mix: Annotated[tuple[MixPart, ...], BeforeValidator(comma_separated)] = ()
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
    """Without a source, it takes samples of the job's data that are not calibrated on, or quantrun's own text."""

    enabled: bool | None = None
    samples: Count | None = None
    max_kl: Annotated[float, Field(gt=0, le=100)] | None = None
    max_perplexity_increase: Annotated[str, BeforeValidator(valid_increase)] | None = None
    tasks: ListOf[PathText] = ()
    limit: Count | None = None
    fewshot: Annotated[int, Field(ge=0, le=1000)] | None = None
    chat_template: bool = False
    min_recovery: Annotated[float, Field(gt=0, le=1), BeforeValidator(as_fraction)] | None = None
    accept: bool = False

    @property
    def task_names(self) -> list[str]:
        """The tasks that are given by a name, and not as a file or a folder."""
        return [task for task in self.tasks if "/" not in task and not task.lower().endswith((".yaml", ".yml"))]

    @property
    def task_paths(self) -> list[Path]:
        return [Path(task).expanduser() for task in self.tasks if task not in self.task_names]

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
    """With none of tp, pp and dp, the planner chooses all three. It chooses ep whenever that is not set."""

    tp: RankCount | None = None
    pp: RankCount | None = None
    dp: RankCount | None = None
    ep: RankCount | None = None
    first_stage_layers: Count | None = None
    last_stage_layers: Count | None = None
    timeout_minutes: Minutes = 60
    connect_minutes: Minutes = 3

    @property
    def is_open(self) -> bool:
        return self.tp is None and self.pp is None and self.dp is None


class EngineSection(Section):
    device: Annotated[Literal["auto", "cuda", "cpu"], AnyCase] = "auto"
    compute_dtype: Dtype = "auto"
    window: Count | None = None
    expert_ranges: Count | None = None
    boundary_memory: Annotated[ByteSize, Field(ge=0)] | None = None
    spill_dir: PathText | None = None
    save_every: Duration = "10m"

    @property
    def save_seconds(self) -> float:
        return float(self.save_every[:-1]) * {"s": 1, "m": 60, "h": 3600}[self.save_every[-1]]


class OutputSection(Section):
    dir: PathText
    formats: Annotated[ListOf[FormatName], Field(min_length=1)] = ("hf",)
    engine: ListOf[Annotated[str, AnyCase, OneOf("engine", ENGINES)]] = ()
    inference_tp: RankCount = 1
    inference_pp: RankCount = 1
    decoder_type: Annotated[str, AnyCase, OneOf("decoder type", DECODER_TYPES)] | None = None
    legacy_kv_scale: bool = False
    nemo_tp: RankCount | None = None
    checkpoint_dir: PathText | None = None
    generate_sample: bool = False
    prompt: Text | None = None
    verify: bool = True
    export: bool = True
    shard_size: Annotated[ByteSize, Field(ge=1)] = ByteSize(5 * 10**9)
    overwrite: bool = False

    @property
    def named_engines(self) -> list[str]:
        """The engines that `engine` selects, by the names that the formats use for them."""
        return [name for engine in self.engine for name in ENGINES[engine]]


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
        """The data section for `evaluation.source`, or None if that is not set.

        Lengths, seed and limits are those of the calibration.
        """
        source_settings = self.evaluation.model_dump(include=set(DataSource.model_fields))
        return self.data.model_copy(update={**source_settings, "mix": ()}) if self.evaluation.source else None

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
