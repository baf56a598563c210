"""The checkpoints that a job asks for, each held against the table of formats and the serving layout."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from quantrun.algorithms import Candidate
from quantrun.errors import Refusal
from quantrun.families import Family, GroupId
from quantrun.formats import FORMATS, OLD_TRTLLM, OWN_LOADER, TRANSFORMERS, TRTLLM, VLLM, Format, Takes
from quantrun.job import OutputSection
from quantrun.planning.expert_limits import leaves_stacked_experts, objection_to_experts
from quantrun.planning.nemo_limits import nemo_problem
from quantrun.planning.serving import serving_tps, split_problem
from quantrun.schemes import kv_cache_name, scheme_name
from quantrun.sources.nemo.settings import as_nemo_keeps
from quantrun.sources.numerics import read_numerics, sliding_window
from quantrun.sources.source import ModelConfig
from quantrun.trtllm_names import TRTLLM_DECODERS

# The kinds of RoPE scaling that TensorRT-LLM's engines apply to these families.
_ENGINE_ROPE_TYPES = ("linear", "dynamic", "llama3")
_SKIPS_SCALES = "skips the scales of Conv1D layers without an error, and computes nonsense"


@dataclass(frozen=True)
class Target:
    # Its path within the output folder.
    name: str
    candidate: Candidate
    format: str
    engines: tuple[str, ...]
    # Sentences on engines that load the format, but not this checkpoint.
    objections: tuple[str, ...]
    serving_tps: tuple[int, ...]
    legacy_kv_scale: bool


@dataclass(frozen=True)
class Targets:
    checkpoints: tuple[Target, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def plan_targets(
    options: OutputSection, candidates: Sequence[Candidate], model: ModelConfig, in_subfolders: bool
) -> Targets:
    if options.inference_pp > model.architecture.layers:
        raise Refusal(f"--inference-pp {options.inference_pp} exceeds the model's {model.architecture.layers} layers.")
    targets = [
        _target(f"{candidate.name}/{name}" if in_subfolders else name, candidate, name, options, model)
        for candidate in candidates
        for name in options.formats
    ]
    notes, warnings = [], []
    if "trtllm" in options.formats:
        notes.append(f"The trtllm format serves {OLD_TRTLLM}. Later versions read --format modelopt.")
        if window := sliding_window(model.config):
            warnings.append(
                f"a trtllm checkpoint cannot state the model's sliding window of {window} tokens. "
                "Give it to the engine as max_attention_window."
            )
    if "nemo" in options.formats and any(r.narrow for candidate in candidates for r in candidate.distinct_recipes):
        notes.append(
            "gate_proj and up_proj leave out the lowest code, so that NeMo restores them at any TP. "
            "output.nemo_tp names one TP instead."
        )
    if "nemo" in options.formats and options.nemo_tp:
        notes.append(f"Restore the nemo checkpoint at TP {options.nemo_tp}. At another, NeMo 2.7 can misplace scales.")
    if "nemo" in options.formats and as_nemo_keeps(model.config) != model.config:
        warnings.append(
            "a nemo checkpoint keeps only the factor of Llama 4's RoPE scaling, as NeMo's own importer does. "
            "Make other formats from this source, and not from that checkpoint."
        )
    for target in targets:
        reasons = " ".join(target.objections)
        if not target.engines:
            warnings.append(f"no engine is known to load {target.name}. {reasons}")
        elif reasons:
            (warnings if _SKIPS_SCALES in reasons else notes).append(
                f"{target.name} is for {', '.join(target.engines)}. {reasons}"
            )
    return Targets(tuple(targets), tuple(notes), tuple(warnings))


def check_options_have_effect(options: OutputSection, targets: Sequence[Target], keys: Collection[str]) -> None:
    if "decoder_type" in keys and options.decoder_type and "trtllm" not in options.formats:
        raise Refusal("output.decoder_type has no effect without --format trtllm. Leave it out.")
    if "nemo_tp" in keys and options.nemo_tp and "nemo" not in options.formats:
        raise Refusal("output.nemo_tp has no effect without --format nemo. Leave it out.")
    if "prompt" in keys and options.prompt and not options.generate_sample:
        raise Refusal("output.prompt has no effect without output.generate_sample=true. Leave it out.")
    if options.checkpoint_dir and (len(targets) > 1 or targets[0].name != options.formats[0]):
        raise Refusal("output.checkpoint_dir takes a job with one algorithm and one format.")
    if "legacy_kv_scale" in keys and options.legacy_kv_scale and not any(t.legacy_kv_scale for t in targets):
        raise Refusal("output.legacy_kv_scale has an effect only on kv_fp8 with --format hf. Leave it out.")


def _target(name: str, candidate: Candidate, format_name: str, options: OutputSection, model: ModelConfig) -> Target:
    if problem := _problem(format_name, candidate, options, model):
        working = [other for other in FORMATS if not _problem(other, candidate, options, model)]
        advice = f" Formats that work: {', '.join(working)}." if working else ""
        raise Refusal(f"--format {format_name} cannot hold {candidate.name}: it {problem}.{advice}")
    tps = serving_tps(candidate, model.architecture)
    if problem := split_problem(candidate, model.architecture, options.inference_tp):
        working_tps = ", ".join(map(str, tps))
        raise Refusal(
            f"--inference-tp {options.inference_tp} {problem}. {candidate.name} is served at TP {working_tps}."
        )
    only_fp8_cache = not candidate.recipes and kv_cache_name(candidate.kv_cache) == "fp8"
    if format_name == "nemo" and options.nemo_tp:
        tps = (options.nemo_tp,)
    if options.legacy_kv_scale and format_name == "hf" and only_fp8_cache:
        return Target(name, candidate, format_name, (f"early releases of {VLLM}",), (), tps, legacy_kv_scale=True)
    verdicts = _verdicts(FORMATS[format_name], candidate)
    for engine, objection in verdicts.items():
        verdicts[engine] = (
            _objection_to_family(engine, format_name, candidate, model.architecture.family)
            or objection
            or objection_to_experts(engine, format_name, candidate, model.architecture)
        )
    return Target(
        name,
        candidate,
        format_name,
        engines=tuple(engine for engine, objection in verdicts.items() if not objection),
        objections=tuple(f"{engine} {objection}." for engine, objection in verdicts.items() if objection),
        serving_tps=tps,
        legacy_kv_scale=False,
    )


def _objection_to_family(engine: str, format_name: str, candidate: Candidate, family: Family) -> str | None:
    if family.is_generic and engine not in (TRANSFORMERS, OWN_LOADER):
        return "has not been tried with this model type"
    if family.is_transposed and engine == TRTLLM:
        return "is not known to have this family"
    if family.is_transposed and engine == TRANSFORMERS and (candidate.recipes or candidate.kv_cache):
        return _SKIPS_SCALES if format_name == "hf" else "fails on this family's quantized layers"
    return None


def _problem(format_name: str, candidate: Candidate, options: OutputSection, model: ModelConfig) -> str | None:
    """Completes 'the format ...'."""
    table, schemes = FORMATS[format_name], candidate.schemes
    if model.architecture.family.name not in table.families and not (
        model.architecture.family.is_generic and format_name == "hf"
    ):
        return f"has no layout for {model.architecture.family.name} models"
    if format_name != "nemo" and leaves_stacked_experts(candidate, model.architecture):
        return "has a layout for this family's experts only if all of them are quantized, or nothing is"
    if not schemes and "none" not in table.schemes:
        return "has no layout for unquantized weights"
    for scheme in schemes:
        if (name := scheme_name(scheme)) not in table.schemes:
            return f"has no layout that an engine loads for the scheme {name}"
        if objection := table.holds.get(name, Takes()).objection(scheme.weights):
            return objection
    if format_name != "torchao" and any(recipe.caps_outliers for recipe in candidate.distinct_recipes):
        return "has no place for the vectors that scale down this encoder's outliers"
    if len(schemes) > 1 and not table.mixes:
        return "takes one scheme for the whole model"
    if candidate.kv_cache and kv_cache_name(candidate.kv_cache) not in table.kv_caches:
        return f"has no {kv_cache_name(candidate.kv_cache)} KV cache scales"
    if format_name == "trtllm":
        return _trtllm_problem(candidate, options, model)
    if format_name == "nemo":
        return nemo_problem(candidate, options, model)
    return _gptq_problem(candidate, model) if format_name == "gptq" else None


def _trtllm_problem(candidate: Candidate, options: OutputSection, model: ModelConfig) -> str | None:
    architecture, pp = model.architecture, options.inference_pp
    family, decoder = architecture.family.name, TRTLLM_DECODERS[architecture.family.name]
    if options.decoder_type not in (None, decoder, family):
        return f"runs {family} models with the decoder type {decoder}, not {options.decoder_type}"
    if decoder == "qwen" and "self_attn.o_proj" in architecture.biased:
        return "has no bias on a Qwen model's o_proj"
    if (scaling := read_numerics(model.config).rope_scaling) and scaling["rope_type"] not in _ENGINE_ROPE_TYPES:
        return f"has no RoPE scaling of the type {scaling['rope_type']!r:.40}"
    if architecture.layers % pp:
        fitting = ", ".join(str(size) for size in range(1, architecture.layers + 1) if architecture.layers % size == 0)
        return f"needs equal stages, so {architecture.layers} layers take --inference-pp {fitting}"
    # Its exclusion list counts layers from the start of each stage.
    for layer, group in architecture.group_ids():
        twin = GroupId(layer % (architecture.layers // pp), group)
        if (GroupId(layer, group) in candidate.recipes) != (twin in candidate.recipes):
            return "leaves the same linears unquantized in every stage, so this ignore list needs --inference-pp 1"
    return None


def _gptq_problem(candidate: Candidate, model: ModelConfig) -> str | None:
    architecture = model.architecture
    for group in dict.fromkeys(group.group for group in candidate.recipes):
        for path in architecture.family.group(group).linears:
            if any(length % 32 for length in architecture.linear_shapes()[path]):
                return f"packs 32 values at a time, and {path} has the shape {list(architecture.linear_shapes()[path])}"
    return None


def _verdicts(table: Format, candidate: Candidate) -> dict[str, str | None]:
    """For each engine that loads one of the candidate's schemes, its objection to the whole, if it has one."""
    by_scheme = {scheme: table.schemes[scheme_name(scheme)] for scheme in candidate.schemes}

    def objection(engine: str) -> str | None:
        for scheme, engines in by_scheme.items():
            if engine not in engines:
                return f"does not load {scheme_name(scheme)} in this format"
            if found := engines[engine].objection(scheme.weights):
                return found
        if len(by_scheme) > 1 and engine not in table.mixes:
            return "takes one scheme for the whole model in this format"
        if candidate.kv_cache and engine not in table.kv_caches[kv_cache_name(candidate.kv_cache)]:
            return f"takes no {kv_cache_name(candidate.kv_cache)} KV cache"
        return None

    return {
        engine: objection(engine) for engines in by_scheme.values() or [table.schemes["none"]] for engine in engines
    }
