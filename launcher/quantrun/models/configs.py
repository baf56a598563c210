"""Reading config.json without transformers: the decoder's part, its sizes, and the settings that change its output."""

from typing import Any, NamedTuple

# transformers' defaults of the RoPE base and of the norms' epsilon, where they are not Llama's.
_DEFAULTS = {"mixtral": (1e6, 1e-5), "llama4": (5e5, 1e-5), "llama4_text": (5e5, 1e-5)}


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the decoder's part of a config. Text models, and some vision models, keep it at the top level."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def size_in(config: dict[str, Any], *keys: str) -> int | None:
    """Return the value of the first of these keys that is a positive whole number in the decoder's config."""
    values = map(text_config(config).get, keys)
    return next((value for value in values if type(value) is int and value > 0), None)


class Numerics(NamedTuple):
    """The settings other than shapes that change what a decoder computes."""

    rope_base: float
    # The scaling's settings, with its kind under "rope_type". None for plain RoPE.
    rope_scaling: dict[str, Any] | None
    norm_epsilon: float
    activation: str


def read_numerics(config: dict[str, Any]) -> Numerics:
    """Read the RoPE settings, the norms' epsilon and the activation from a config.

    transformers 5 keeps the RoPE base in `rope_parameters`, and version 4 beside `rope_scaling`. The defaults are right
    for the types that are exported to formats that spell these settings out.
    """
    (usual_base, epsilon), config = _DEFAULTS.get(str(config.get("model_type")), (1e4, 1e-6)), text_config(config)
    stored = config.get("rope_scaling") or config.get("rope_parameters")
    rope = dict(stored) if isinstance(stored, dict) else {}
    base = rope.pop("rope_theta", None) or config.get("rope_theta") or usual_base
    older_kind = rope.pop("type", "default")
    scaling = None if rope.setdefault("rope_type", older_kind) == "default" else rope
    return Numerics(base, scaling, config.get("rms_norm_eps", epsilon), config.get("hidden_act", "silu"))


def sliding_window(config: dict[str, Any]) -> int | None:
    """Return how far back attention reaches in some or all layers, if the model limits that."""
    if config.get("model_type") == "mistral" or config.get("use_sliding_window"):
        window: int | None = config.get("sliding_window", 4096)
        return window
    return config.get("sliding_window") if config.get("model_type") == "mixtral" else None


def cache_lenders(config: dict[str, Any]) -> dict[int, int]:
    """Return for each layer that reads an earlier one's KV cache, as Gemma 4's last do, which layer that is."""
    kinds = text_config(config).get("layer_types") or []
    first = len(kinds) - (size_in(config, "num_kv_shared_layers") or 0)
    last_of_kind = {kind: layer for layer, kind in enumerate(kinds[:first])}
    return {layer: last_of_kind[kind] for layer, kind in enumerate(kinds) if layer >= first and kind in last_of_kind}
