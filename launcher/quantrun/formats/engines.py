"""The table of which engine takes which format, scheme and model type, and of how that is known.

The planner, `--engine`, the model card and the docs' tables derive from it. `limits.py` has the exceptions that single
model types make.
"""

from dataclasses import dataclass
from typing import Literal

from quantrun.config.names import BRIDGE, GPTQMODEL, NEMO, OLD_TRTLLM, QUANTRUN_LOAD, SGLANG, TRANSFORMERS, TRTLLM, VLLM
from quantrun.quant.schemes import OF_ANY_BITS, SCHEMES, NumberFormat

# In the tests the engine has computed logits, or its loader has filled every parameter; or only its source was read.
Evidence = Literal["generated", "loaded", "read"]


@dataclass(frozen=True)
class Takes:
    """The variants of a scheme that an engine loads or a format holds. A field left at None allows any value."""

    bits: tuple[int, ...] | None = None
    group_sizes: tuple[int | str, ...] | None = None
    # The bit widths at which weights may have zero points.
    asymmetric_bits: tuple[int, ...] | None = None

    def objection(self, weights: NumberFormat) -> str | None:
        """Say why these weights are not taken, in words that follow the engine's name. None if they are."""
        if self.bits is not None and weights.bits not in self.bits:
            return f"takes only {_either(self.bits)} bits"
        if self.group_sizes is not None and (weights.group_size or "channel") not in self.group_sizes:
            return f"takes only the group size {_either(self.group_sizes)}"
        if self.asymmetric_bits is not None and not weights.symmetric and weights.bits not in self.asymmetric_bits:
            return f"takes no asymmetric {weights.bits}-bit weights"
        return None


@dataclass(frozen=True)
class Loads:
    """What an engine takes of one format."""

    schemes: dict[str, Takes]
    # Engines load routed experts with dedicated layers, which know fewer schemes.
    experts: tuple[str, ...] = ()
    kv_caches: tuple[str, ...] = ()
    # Whether a model may have several schemes, and a quantized head.
    mixes: bool = False
    head: bool = False


@dataclass(frozen=True)
class Engine:
    """What is known of one engine."""

    version: str
    # How its `formats` are known.
    evidence: Evidence
    formats: dict[str, Loads]
    # How each model type is known. None stands for all that a format holds, and any other type is untried.
    types: dict[str, Evidence] | None = None
    # Model types that it does not have, and those in which it has no quantized head.
    lacks: tuple[str, ...] = ()
    lacks_head: tuple[str, ...] = ()

    def evidence_of(self, model_type: str) -> Evidence | None:
        """Return how it is known to take this model type, or None if it is not."""
        return self.evidence if self.types is None else self.types.get(model_type)


def _either(values: tuple[object, ...]) -> str:
    return " or ".join(map(str, values))


def _any(*schemes: str, **limited: Takes) -> dict[str, Takes]:
    """Declare every variant of the `schemes`, and some variants of the `limited` ones."""
    return {**dict.fromkeys(schemes, Takes()), **limited}


def _known(evidence: Evidence, types: str) -> dict[str, Evidence]:
    return dict.fromkeys(types.split(), evidence)


_MARLIN_GROUPS = (32, 64, 128, "channel")
_GROUPS_OF_128, _TRTLLM_INT4 = Takes(group_sizes=(128,)), Takes(group_sizes=(64, 128))
_FP4, _FP8_CACHE = ("nvfp4", "nvfp4_weight"), ("fp8",)
_SERVED_IN_HF = ("none", "fp8", "fp8_dynamic", "int8", "int8_dynamic", "int8_weight", *_FP4, "mxfp4")
_MARLIN_GPTQ = Loads(_any("int8_weight", int4=Takes((4, 8), _MARLIN_GROUPS, asymmetric_bits=())))
_OF_NEMO = ("fp8", "block_fp8", "int8", "int4", "w4a8", "nvfp4")
# Only modelopt's quantizers have these, in a Megatron model.
_SIMULATED = ("mxfp6_e3m2", "mxint8")
_OF_BRIDGE = (*_OF_NEMO, *_SIMULATED)
_IN_HF = tuple(name for name in SCHEMES if name not in _SIMULATED)

# `quantrun.load` also decodes any checkpoint in these formats.
DECODED = ("hf", "modelopt")
# Where several take a checkpoint, they are listed in this order.
SUPPORT = {
    QUANTRUN_LOAD: Engine(
        "this release",
        "generated",
        {"torchao": Loads(_any("int8", "int8_dynamic", "int8_weight"), mixes=True)},
    ),
    GPTQMODEL: Engine(
        "7.7",
        "generated",
        # It trusts zero points in this layout only from its own exporter.
        {"gptq": Loads(_any("int8_weight", int4=Takes(asymmetric_bits=())))},
    ),
    TRANSFORMERS: Engine(
        "5",
        "generated",
        {
            "hf": Loads(
                _any(*_IN_HF),
                tuple(name for name in _IN_HF if not name.startswith(("none", "block_fp8", "nvfp4", "mxfp8"))),
                ("fp8", "int8"),
                mixes=True,
                head=True,
            ),
            "gptq": Loads(_any("int8_weight", "int4")),
            # It does not read a static input scale.
            "torchao": Loads(_any("int8_dynamic", "int8_weight"), mixes=True),
        },
    ),
    TRTLLM: Engine(
        "after 1.2",
        "read",
        {
            "hf": Loads(_any("none")),
            "modelopt": Loads(
                _any("none", "fp8", "fp8_dynamic", "nvfp4", int4=_TRTLLM_INT4)
                | dict.fromkeys(("block_fp8", "w4a8"), _GROUPS_OF_128),
                ("fp8", "w4a8", "nvfp4"),
                _FP8_CACHE,
                mixes=True,
            ),
        },
        _known("read", "llama mistral qwen2 qwen3 phi3 gemma3 gemma3_text qwen2_5_vl mixtral qwen3_moe llama4")
        | _known("read", "qwen3_5_moe qwen3_next glm4_moe nemotron_h"),
        lacks=("gpt2", "gemma2", "idefics3", "llama4_text", "granitemoe", "muse_glimmer"),
    ),
    OLD_TRTLLM: Engine(
        "up to 1.2",
        "read",
        {
            "trtllm": Loads(
                _any("none", "fp8", "int8", "nvfp4", int4=_TRTLLM_INT4, w4a8=_GROUPS_OF_128), (), ("fp8", "int8")
            )
        },
    ),
    VLLM: Engine(
        "0.33",
        "generated",
        {
            "hf": Loads(
                # It loads further MX schemes, but may round their inputs as it does those of mxfp4 or mxfp8.
                _any(*_SERVED_IN_HF, "fp8_weight", "fp8_tensor_dynamic", "fp8_tensor_weight", "mxfp8")
                | dict.fromkeys(("block_fp8", "w4a8_dynamic"), _GROUPS_OF_128)
                | dict.fromkeys(OF_ANY_BITS, Takes(group_sizes=_MARLIN_GROUPS)),
                ("fp8", "fp8_dynamic", "block_fp8", "int8_dynamic", "int8_weight", "int4", *_FP4, "mxfp4", "mxfp8"),
                _FP8_CACHE,
                mixes=True,
                head=True,
            ),
            "modelopt": Loads(
                _any("fp8", "fp8_dynamic", *_FP4, block_fp8=_GROUPS_OF_128), ("fp8", *_FP4), _FP8_CACHE, mixes=True
            ),
            "gptq": _MARLIN_GPTQ,
        },
        _known(
            "generated", "llama mistral qwen2 qwen3 phi3 gpt2 gemma2 gemma3_text gemma4 qwen2_5_vl qwen3_vl idefics3"
        )
        | _known("generated", "mistral3 muse_glimmer mixtral qwen3_moe qwen3_vl_moe llama4 llama4_text granitemoe")
        | _known("generated", "glm4_moe")
        | _known("loaded", "gemma3 qwen3_5 qwen3_5_moe qwen3_next deepseek_v3 deepseek_v32 glm_moe_dsa")
        | _known("loaded", "nemotron_h gpt_oss minimax_m2 glm5_next qwen4_exp"),
        lacks_head=("gemma2", "qwen3_next", "gpt_oss", "qwen4_exp"),
    ),
    SGLANG: Engine(
        "1.0.1",
        "read",
        {
            "hf": Loads(
                _any(*_SERVED_IN_HF, block_fp8=_GROUPS_OF_128, int4=Takes((4, 8), _MARLIN_GROUPS, (4,))),
                ("fp8", "fp8_dynamic", "block_fp8", "int8_weight", "int4", *_FP4),
                _FP8_CACHE,
            ),
            "modelopt": Loads(_any("fp8", *_FP4), ("fp8", *_FP4), _FP8_CACHE),
            "gptq": _MARLIN_GPTQ,
        },
        _known("read", "llama mistral qwen2 qwen3 phi3 gpt2 gemma2 gemma3 gemma3_text qwen2_5_vl mixtral qwen3_moe")
        | _known("read", "llama4 llama4_text"),
        lacks=("idefics3",),
    ),
    NEMO: Engine("2.7", "generated", {"nemo": Loads(_any("none", *_OF_NEMO), _OF_NEMO, ("fp8", "nvfp4"))}),
    BRIDGE: Engine("0.8", "generated", {"bridge": Loads(_any("none", *_OF_BRIDGE), _OF_BRIDGE, ("fp8", "nvfp4"))}),
}


def loaders_of(format_name: str) -> dict[str, Loads]:
    """Return what each engine that loads the format takes of it. The format holds what any of them takes."""
    return {name: engine.formats[format_name] for name, engine in SUPPORT.items() if format_name in engine.formats}


def schemes_of(format_name: str) -> list[str]:
    """Return the names of the schemes that a format holds."""
    return [scheme for scheme in SCHEMES if any(scheme in each.schemes for each in loaders_of(format_name).values())]
