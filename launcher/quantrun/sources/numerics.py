"""The settings of config.json that change what a model computes without showing in any tensor."""

from typing import Any, NamedTuple

from quantrun.families import FAMILIES
from quantrun.sources.architecture import text_config

# Further such settings, of some families. Only Hugging Face's configs state them.
FURTHER_NUMERICS = (
    *("activation_function", "layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    *("hidden_activation", "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"),
    *("norm_topk_prob", "attention_chunk_size", "use_qk_norm"),
)


class Numerics(NamedTuple):
    rope_base: float
    # With its kind under "rope_type", or None for plain RoPE.
    rope_scaling: dict[str, Any] | None
    norm_epsilon: float
    activation: str


def read_numerics(config: dict[str, Any]) -> Numerics:
    """transformers 5 keeps the base in `rope_parameters`, and version 4 beside `rope_scaling`.

    The defaults are right for the families that are exported to formats that spell these out.
    """
    family, config = FAMILIES.get(str(config.get("model_type")), FAMILIES["llama"]), text_config(config)
    stored = config.get("rope_scaling") or config.get("rope_parameters")
    rope = dict(stored) if isinstance(stored, dict) else {}
    base = rope.pop("rope_theta", None) or config.get("rope_theta") or family.default_rope_base
    older_kind = rope.pop("type", "default")
    scaling = None if rope.setdefault("rope_type", older_kind) == "default" else rope
    return Numerics(base, scaling, config.get("rms_norm_eps", family.default_epsilon), config.get("hidden_act", "silu"))


def sliding_window(config: dict[str, Any]) -> int | None:
    """How far back attention reaches in some or all layers, if the model limits that."""
    if config.get("model_type") == "mistral" or config.get("use_sliding_window"):
        window: int | None = config.get("sliding_window", 4096)
        return window
    return config.get("sliding_window") if config.get("model_type") == "mixtral" else None
