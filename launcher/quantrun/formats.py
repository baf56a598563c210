"""The table of checkpoint formats: which schemes and families each can hold, and which engines load the result.

The engines' limits come from their sources: vLLM 0.33, SGLang 1.0.1, gptqmodel 7.7, and TensorRT-LLM with and
without its engine backend. docs/formats.md says which of them have been run.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from quantrun.families import ENCODERS, FAMILIES
from quantrun.schemes import NumberFormat, Scheme
from quantrun.trtllm_names import TRTLLM_DECODERS

TRANSFORMERS, VLLM, SGLANG, GPTQMODEL = "transformers", "vLLM", "SGLang", "gptqmodel"
TRTLLM, OLD_TRTLLM = "TensorRT-LLM", "TensorRT-LLM up to 1.2"
NEMO, OWN_LOADER = "NeMo 2.7", "quantrun.load"
# What each value of --engine stands for. quantrun.load is transformers, but for the torchao format.
ENGINES = {
    "transformers": (TRANSFORMERS,),
    "vllm": (VLLM,),
    "sglang": (SGLANG,),
    "trtllm": (TRTLLM, OLD_TRTLLM),
    "gptqmodel": (GPTQMODEL,),
    "nemo": (NEMO,),
    "quantrun": (OWN_LOADER, TRANSFORMERS),
}


@dataclass(frozen=True)
class Takes:
    """Some of a scheme's variants. A field left at None takes any."""

    bits: tuple[int, ...] | None = None
    group_sizes: tuple[int | str, ...] | None = None
    # The widths at which weights may have zero points.
    asymmetric_bits: tuple[int, ...] | None = None

    def objection(self, weights: NumberFormat) -> str | None:
        """Completes 'the engine ...'."""
        if self.bits is not None and weights.bits not in self.bits:
            return f"takes only {_either(self.bits)} bits"
        if self.group_sizes is not None and (weights.group_size or "channel") not in self.group_sizes:
            return f"takes only the group size {_either(self.group_sizes)}"
        if self.asymmetric_bits is not None and not weights.symmetric and weights.bits not in self.asymmetric_bits:
            return f"takes no asymmetric {weights.bits}-bit weights"
        return None


def _either(values: tuple[object, ...]) -> str:
    return " or ".join(map(str, values))


@dataclass(frozen=True)
class Format:
    # For each scheme that it holds, the engines that load the result.
    schemes: dict[str, dict[str, Takes]]
    kv_caches: dict[str, tuple[str, ...]]
    # The engines that load a model with several schemes. Without any, the format holds no such model.
    mixes: tuple[str, ...]
    families: tuple[str, ...] = tuple(FAMILIES)
    # Where the layout itself holds only some of a scheme's variants.
    holds: dict[str, Takes] = field(default_factory=dict)


def _any(*engines: str) -> dict[str, Takes]:
    return dict.fromkeys(engines, Takes())


_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
_MARLIN_GROUPS = (32, 64, 128, "channel")
_TRTLLM_INT4, _OF_128 = Takes(group_sizes=(64, 128)), Takes(group_sizes=(128,))
_NVIDIA_INT4 = dict.fromkeys(("int4", "w4a8"), Takes((4,), (8, 16, 32, 64, 128, 256), asymmetric_bits=()))

FORMATS = {
    "hf": Format(
        {
            "none": _any(TRANSFORMERS, VLLM, TRTLLM, SGLANG),
            "fp8": _any(TRANSFORMERS, VLLM, SGLANG),
            "fp8_dynamic": _any(TRANSFORMERS, VLLM, TRTLLM, SGLANG),
            "block_fp8": {**_any(TRANSFORMERS), VLLM: _OF_128},
            "int8": _any(TRANSFORMERS, VLLM, SGLANG),
            "int8_dynamic": _any(TRANSFORMERS, VLLM, SGLANG),
            "int8_weight": _any(TRANSFORMERS, VLLM, SGLANG),
            "int4": {
                **_any(TRANSFORMERS),
                VLLM: Takes(group_sizes=_MARLIN_GROUPS),
                SGLANG: Takes((4, 8), _MARLIN_GROUPS, asymmetric_bits=(4,)),
            },
            "w4a8": _any(TRANSFORMERS),
            "nvfp4": _any(TRANSFORMERS, VLLM, TRTLLM, SGLANG),
            "nvfp4_weight": _any(TRANSFORMERS, VLLM, SGLANG),
            "mxfp4": _any(TRANSFORMERS, VLLM, SGLANG),
        },
        kv_caches={"fp8": (TRANSFORMERS, VLLM, TRTLLM, SGLANG), "int8": (TRANSFORMERS,)},
        mixes=(TRANSFORMERS, VLLM),
    ),
    "modelopt": Format(
        {
            "none": _any(TRTLLM),
            "fp8": _any(TRTLLM, VLLM, SGLANG),
            "fp8_dynamic": _any(TRTLLM, VLLM),
            "block_fp8": {TRTLLM: _OF_128, VLLM: _OF_128},
            "int4": {TRTLLM: _TRTLLM_INT4},
            "w4a8": {TRTLLM: _OF_128},
            "nvfp4": _any(TRTLLM, VLLM, SGLANG),
            "nvfp4_weight": _any(VLLM, SGLANG),
        },
        kv_caches={"fp8": (TRTLLM, VLLM, SGLANG)},
        mixes=(TRTLLM, VLLM),
        holds=_NVIDIA_INT4,
    ),
    "trtllm": Format(
        {
            "none": _any(OLD_TRTLLM),
            "fp8": _any(OLD_TRTLLM),
            "int8": _any(OLD_TRTLLM),
            "int4": {OLD_TRTLLM: _TRTLLM_INT4},
            "w4a8": {OLD_TRTLLM: _OF_128},
            "nvfp4": _any(OLD_TRTLLM),
        },
        kv_caches={"fp8": (OLD_TRTLLM,), "int8": (OLD_TRTLLM,)},
        mixes=(),
        families=tuple(TRTLLM_DECODERS),
        holds=_NVIDIA_INT4,
    ),
    "gptq": Format(
        {
            "int8_weight": _any(GPTQMODEL, TRANSFORMERS, VLLM, SGLANG),
            "int4": {
                # It trusts zero points in this layout only from its own exporter. transformers takes them.
                GPTQMODEL: Takes(asymmetric_bits=()),
                TRANSFORMERS: Takes(),
                **dict.fromkeys((VLLM, SGLANG), Takes((4, 8), _MARLIN_GROUPS, asymmetric_bits=())),
            },
        },
        kv_caches={},
        mixes=(),
        families=(*_LLAMA_LIKE, "gpt2"),
    ),
    "nemo": Format(
        {scheme: _any(NEMO) for scheme in ("none", "fp8", "block_fp8", "int8", "int4", "w4a8", "nvfp4")},
        kv_caches={"fp8": (NEMO,), "nvfp4": (NEMO,)},
        mixes=(),
        families=(*_LLAMA_LIKE, "mixtral", "llama4", "llama4_text"),
        holds={"int4": Takes(asymmetric_bits=())},
    ),
    "torchao": Format(
        {
            # transformers does not read a static input scale.
            "int8": _any(OWN_LOADER),
            "int8_dynamic": _any(OWN_LOADER, TRANSFORMERS),
            "int8_weight": _any(OWN_LOADER, TRANSFORMERS),
        },
        kv_caches={},
        mixes=(OWN_LOADER, TRANSFORMERS),
        families=(*_LLAMA_LIKE, *ENCODERS),
    ),
}


def has_engine(format_name: str, engine: str) -> bool:
    """Whether this value of --engine takes any checkpoint of the format."""
    return any(name in takers for name in ENGINES[engine] for takers in FORMATS[format_name].schemes.values())


def served_dtype(model_dtype: str, format_names: Collection[str]) -> str:
    """The narrowest dtype that checkpoints in these formats declare. The trtllm format casts float32 to float16."""
    return "float16" if model_dtype == "float32" and "trtllm" in format_names else model_dtype


def is_packed(scheme: Scheme) -> bool:
    """Whether the hf format stores the scheme's codes as `weight_packed`, and not as `weight`."""
    if scheme.weights.kind == "float":
        return scheme.weights.bits == 4
    return not (scheme.activations and scheme.activations.kind == "int")
