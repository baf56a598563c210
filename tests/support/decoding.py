"""Each format's tensors as plain weights. Written from the formats' descriptions, and sharing no code with quantrun."""

import json

import numpy as np
import torch
from safetensors.torch import load_file

from tests.support.models import read_tensors

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fields(words, bits, count):
    stream = np.unpackbits(words.contiguous().view(torch.uint8).numpy(), axis=1, bitorder="little")
    return torch.tensor(stream[:, : count * bits].reshape(len(words), count, bits) @ 2 ** np.arange(bits))


def fp4(packed):
    codes = fields(packed, 4, 2 * packed.shape[1])
    return FP4[codes % 8] * (1 - 2 * (codes // 8))


def stretched(scale, like):
    scale = scale.float().reshape(len(scale) if scale.dim() else 1, -1)
    return scale.repeat_interleave(like.shape[0] // scale.shape[0], 0).repeat_interleave(
        like.shape[1] // scale.shape[1], 1
    )


def _modules(tensors, marker):
    """Takes each quantized linear's parts out of `tensors`, all but its bias and KV scales."""
    for module in [name.removesuffix(marker) for name in tensors if name.endswith(marker)]:
        part_names = [
            name
            for name in tensors
            if name.startswith(f"{module}.") and not name.endswith(("bias", ".k_scale", ".v_scale"))
        ]
        yield module, {name.removeprefix(f"{module}."): tensors.pop(name) for name in part_names}


def _is_conv1d(module):
    """vLLM transposes the tensor named `weight` of such a module, and no other."""
    return module.endswith((".c_attn", ".c_proj", ".c_fc"))


def decode_hf(folder):
    tensors = read_tensors(folder)
    for module, parts in _modules(tensors, ".weight_scale"):
        scale, codes = parts["weight_scale"], parts.get("weight")
        if "weight_shape" in parts:
            outputs, inputs = parts["weight_shape"].tolist()
            bits = parts["weight_packed"].shape[1] * 32 // inputs
            codes = fields(parts["weight_packed"], bits, inputs) - 2 ** (bits - 1)
            if "weight_zero_point" in parts:
                codes = codes - stretched(
                    fields(parts["weight_zero_point"].T, bits, outputs).T - 2 ** (bits - 1), codes
                )
        elif codes is None:
            codes = fp4(parts["weight_packed"])
        elif _is_conv1d(module):
            codes = codes.T
        scale = 2 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale
        weight = codes.float() * stretched(scale, codes) / parts.get("weight_global_scale", 1)
        tensors[f"{module}.weight"] = weight.T if _is_conv1d(module) else weight
        if "input_scale" in parts or "input_global_scale" in parts:
            tensors[f"{module}.input_scale"] = parts.get("input_scale", 1 / parts.get("input_global_scale", 1))
    return tensors


def _nvidia_weight(weight, scale, scale_2, pre_quant_scale):
    if scale.dtype == torch.float8_e4m3fn:
        codes = fp4(weight)
        return codes * stretched(scale, codes) * scale_2
    if scale.dim() == 2:
        weight = (fields(weight.T, 4, 2 * len(weight)).T + 8) % 16 - 8
    return weight.float() * stretched(scale, weight) * pre_quant_scale


def decode_modelopt(folder):
    tensors = read_tensors(folder)
    for module, parts in _modules(tensors, ".weight_scale"):
        turned = torch.t if _is_conv1d(module) else torch.clone
        scales = parts["weight_scale"], parts.get("weight_scale_2"), parts.get("pre_quant_scale", 1)
        tensors[f"{module}.weight"] = turned(_nvidia_weight(turned(parts["weight"]), *scales))
        tensors |= {f"{module}.input_scale": parts["input_scale"]} if "input_scale" in parts else {}
    return {name.replace("k_proj.k_", "k_").replace("v_proj.v_", "v_"): tensor for name, tensor in tensors.items()}


def decode_gptq(folder):
    tensors, bits = read_tensors(folder), json.loads((folder / "quantize_config.json").read_text())["bits"]
    for module, parts in _modules(tensors, ".qweight"):
        groups, scales = parts["g_idx"].long(), parts["scales"]
        zeros = fields(parts["qzeros"], bits, scales.shape[1]) + 1
        codes = fields(parts["qweight"].T, bits, len(groups))
        tensors[f"{module}.weight"] = (codes - zeros[groups].T) * scales[groups].T.float()
    return tensors


_FROM_TRTLLM = {
    "transformer.vocab_embedding": "model.embed_tokens",
    "transformer.ln_f": "model.norm",
    "transformer.": "model.",
    "post_layernorm": "post_attention_layernorm",
    "attention.dense": "self_attn.o_proj",
    "attention.qkv": "self_attn.qkv",
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
    "attention.k_cache_scaling_factor": "self_attn.k_scale",
    "attention.v_cache_scaling_factor": "self_attn.v_scale",
    "mlp.gate": "mlp.up_proj",
    "mlp.fc": "mlp.gate_proj",
    "mlp.proj": "mlp.down_proj",
}


def _decode_rank(file, config, first_layer):
    tensors, renamed = load_file(file), {}
    for module, parts in _modules(tensors, ".weights_scaling_factor"):
        stored = [parts.get(name, 1) for name in ("weights_scaling_factor_2", "prequant_scaling_factor")]
        tensors[f"{module}.weight"] = _nvidia_weight(parts["weight"], parts["weights_scaling_factor"], *stored)
        if "activation_scaling_factor" in parts:
            tensors[f"{module}.input_scale"] = parts["activation_scaling_factor"]
    tp, size = config["mapping"]["tp_size"], config["head_size"]
    heads = [config["num_attention_heads"] // tp, *[max(1, config["num_key_value_heads"] // tp)] * 2]
    for name, tensor in tensors.items():
        for old, new in _FROM_TRTLLM.items():
            name = name.replace(old, new)
        if (parts := name.split("."))[1] == "layers":
            name = ".".join([*parts[:2], str(int(parts[2]) + first_layer), *parts[3:]])
        if "qkv" in name:
            pieces = [tensor] * 3 if "scale" in name else tensor.split([count * size for count in heads])
            renamed |= {name.replace("qkv", f"{kind}_proj"): piece for kind, piece in zip("qkv", pieces, strict=True)}
        elif "kv_cache" not in name:
            renamed[name] = tensor
    return renamed


def decode_trtllm(folder):
    config, whole = json.loads((folder / "config.json").read_text()), {}
    tp, pp = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
    for stage in range(pp):
        files = [folder / f"rank{stage * tp + rank}.safetensors" for rank in range(tp)]
        ranks = [_decode_rank(file, config, stage * config["num_hidden_layers"] // pp) for file in files]
        for name in ranks[0]:
            pieces, by_columns = [rank[name] for rank in ranks], "o_proj" in name or "down_proj" in name
            copies = max(1, tp // config["num_key_value_heads"]) if "k_proj" in name or "v_proj" in name else 1
            if "norm" in name or "scale" in name or (by_columns and "bias" in name):
                copies = tp
            assert all(torch.equal(piece, pieces[rank // copies * copies]) for rank, piece in enumerate(pieces)), name
            whole[name] = torch.cat(pieces[::copies], dim=int(by_columns)) if copies < tp else pieces[0]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert not whole[name][config["vocab_size"] :].any()
        whole[name] = whole[name][: config["vocab_size"]]
    return whole


def decode_torchao(folder):
    tensors = read_tensors(folder)
    for module, parts in _modules(tensors, "._weight_qdata"):
        tensors[f"{module}.weight"] = (parts["_weight_qdata"].float() - parts["_weight_zero_point"]) * parts[
            "_weight_scale"
        ]
        if "_weight_act_quant_scale" in parts:
            tensors[f"{module}.input_scale"] = parts["_weight_act_quant_scale"].flatten()
    return tensors


DECODERS = {
    "hf": decode_hf,
    "torchao": decode_torchao,
    "modelopt": decode_modelopt,
    "trtllm": decode_trtllm,
    "gptq": decode_gptq,
}
