"""Plain torch in place of vLLM's compiled kernels, so that its CUDA wheel generates on a CPU. For vLLM's environment.

vLLM chooses a kernel for each quantized layer from a list, and these are put on the lists. Its scheduler, models,
config parsing, loaders, the choice of each layer's scheme, and its handling of scales after loading stay its own.
"""

from contextlib import suppress
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
import vllm
import vllm._custom_ops as ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_w8a8_fp8,
    compressed_tensors_moe_w8a8_int8,
    compressed_tensors_moe_w8a8_mxfp8,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.utils import marlin_utils, mxfp8_utils
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as fp4
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.scalar_type import scalar_types
from vllm.v1.attention.backends import cpu_attn, fa_utils

FP8 = torch.float8_e4m3fn
# The engine's arguments with which it calls no other compiled kernel.
WITHOUT_CUSTOM_OPS = {
    "gpu_memory_utilization": 0.05,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"ir_op_priority": dict.fromkeys(("rms_norm", "fused_add_rms_norm"), ("native",))},
}


def scaled(codes, scales):
    """Multiplies each block of a matrix by its scale."""
    scales = scales.float().view(scales.shape if scales.dim() == 2 else (-1, 1))
    blocks = codes.float().unflatten(1, (scales.shape[1], -1)).unflatten(0, (len(scales), -1))
    return (blocks * scales[:, None, :, None]).reshape(codes.shape)


def unpacked(words, bits):
    """The unsigned fields of each row, which is one little-endian stream of bits."""
    if bits == 4:
        pairs = words.contiguous().view(torch.uint8)
        return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1).view(torch.int8)
    stream = (words.contiguous().view(torch.uint8)[..., None] >> torch.arange(8)).flatten(1) & 1
    return (stream.unflatten(1, (-1, bits)) << torch.arange(bits)).sum(2)


def in_8_bits(values, dtype, scale=None, group=None):
    """`values` after rounding with a static scale, or with one for each group of a token, or for all of it."""
    # vLLM's int8 kernels divide by 127, and compressed-tensors by 127.5. That errs as much, but in other places.
    groups, highest = values.float().unflatten(-1, (-1, group or values.shape[-1])), 448 if dtype == FP8 else 127.5
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / highest if scale is None else scale.float()
    codes = (groups / scale).clamp(-448, 448).to(FP8) if dtype == FP8 else (groups / scale).round().clamp(-128, 127)
    return (codes.float() * scale).view(values.shape)


def in_mxfp4(values):
    groups = values.float().unflatten(-1, (-1, 32))
    scale = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 6).log2().ceil().exp2()
    return (fp4.cast_to_fp4(groups / scale) * scale).view(values.shape)


def in_4_bits(values):
    scale = values.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 7.5
    return (values / scale).round().clamp(-8, 7) * scale


def in_mxfp8(values):
    return from_mxfp8(*mxfp8_utils._mxfp8_e4m3_quantize_torch(values))


def from_mxfp8(codes, exponents):
    return scaled(codes, (exponents.float() - 127).exp2())


def from_mxfp4(pairs, exponents):
    return scaled(fp4.break_fp4_bytes(pairs, torch.float32), (exponents.float() - 127).exp2())


def product(inputs, weight, bias, dtype):
    return F.linear(inputs.float(), weight, None if bias is None else bias.float()).to(dtype)


class Anywhere:
    is_supported = can_implement = classmethod(lambda *_, **__: (True, None))
    get_min_capability = classmethod(lambda cls: -1)


class PackedIntegers(Anywhere, linear.MPLinearKernel):
    def process_weights_after_loading(self, layer):
        def by_output(parameter):
            return parameter.data if parameter.output_dim == 0 else parameter.data.T

        (words, scales, zeros), kind = self._get_weight_params(layer), self.config.weight_type
        codes = unpacked(by_output(words), kind.size_bits)[:, : self.config.partition_weight_shape[0]]
        layer.decoded = scaled(codes - (8 if kind == scalar_types.int4 else kind.bias), by_output(scales))
        if self.config.zero_points:
            offsets = unpacked(by_output(zeros).T, kind.size_bits).T * by_output(scales).float()
            layer.decoded -= scaled(torch.ones_like(codes), offsets)

    def apply_weights(self, layer, x, bias=None):
        inputs = in_8_bits(x, FP8) if self.config.act_type == FP8 else x
        if asked := getattr(layer, "_humming_input_quant_config", None):
            inputs = in_8_bits(x, torch.int8) if asked["num_bits"] == 8 else in_4_bits(x)
        return product(inputs, layer.decoded, bias, x.dtype)


class Fp8(Anywhere, linear.FP8ScaledMMLinearKernel):
    def apply_scaled_mm(self, *, A, B, out_dtype, As, Bs, bias, output_shape):
        return product(scaled(A, As), scaled(B.T, Bs), bias, out_dtype).view(output_shape)


class Fp8Weights(Fp8):
    def apply_weights(self, layer, x, bias=None):
        return product(x, scaled(layer.weight.T, layer.weight_scale), bias, x.dtype)


class BlockFp8(Anywhere, Fp8BlockScaledMMLinearKernel):
    def apply_block_scaled_mm(self, A, B, As, Bs):
        return scaled(A, As) @ scaled(B, Bs).T


class Int8(Anywhere, linear.TritonInt8ScaledMMLinearKernel):
    def apply_weights(self, layer, x, bias=None):
        codes, scales, input_scale, _, _ = self._get_layer_params(layer)
        return product(in_8_bits(x, torch.int8, input_scale), scaled(codes.T, scales), bias, x.dtype)


class Nvfp4Weights(linear.EmulationNvFp4LinearKernel):
    def apply_weights(self, layer, x, bias=None):
        parts = layer.weight, layer.weight_scale, layer.weight_global_scale
        return product(x, fp4.dequantize_to_dtype(*parts, torch.float32, swizzle=False), bias, x.dtype)


class Mxfp4(Anywhere, linear.MxFp4LinearKernel):
    def process_weights_after_loading(self, layer):
        layer.decoded = from_mxfp4(layer.weight, layer.weight_scale)

    def apply_weights(self, layer, x, bias=None):
        return product(in_mxfp4(x) if self.config.activation_quant_key else x, layer.decoded, bias, x.dtype)


class Mxfp8(Anywhere, linear.Mxfp8LinearKernel):
    def process_weights_after_loading(self, layer):
        layer.decoded = from_mxfp8(layer.weight, layer.weight_scale)

    def apply_weights(self, layer, x, bias=None):
        return product(in_mxfp8(x), layer.decoded, bias, x.dtype)


class Experts(cpu_moe.CPUUnquantizedExperts):
    """Experts in any scheme. Part 1 is an expert's gate and up projections, and part 2 its down projection."""

    rounds_fp4_inputs = True
    is_supported_config = staticmethod(lambda *_: (True, None))

    def process_weights_after_loading(self, layer):
        pass

    def moe_problem_size(self, a1, w1, w2, topk_ids):
        return len(w1), len(a1), w1.shape[1], a1.shape[1], topk_ids.shape[1]

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options):
        total, weighs_inputs = torch.zeros(output.shape), options["apply_router_weight_on_input"]
        for expert in topk_ids.unique().tolist():
            rows, choices = torch.where(topk_ids == expert)
            inner = self._activated(self._linear(1, expert, w1[expert], hidden_states[rows]), activation)
            result = self._linear(2, expert, w2[expert], inner)
            total[rows] += result if weighs_inputs else result * topk_weights[rows, choices, None]
        output.copy_(total)

    def _activated(self, values, activation):
        function = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}[activation.value]
        gate, up = values.chunk(2, dim=1)
        return function(gate) * up

    def _linear(self, part, expert, codes, inputs):
        config = self.quant_config
        scales, zeros, bias, global_scale = (
            None if (stack := getattr(config, name)) is None else stack[expert]
            for name in (f"w{part}_scale", f"w{part}_zp", f"w{part}_bias", f"g{part}_alphas")
        )
        if config.weight_quant_dtype == "nvfp4":
            weight = fp4.dequantize_to_dtype(codes, scales, global_scale, torch.float32, swizzle=False)
            if self.rounds_fp4_inputs:
                inputs = fp4.ref_nvfp4_quant_dequant(inputs.float(), getattr(config, f"a{part}_gscale"), 16)
        elif config.weight_quant_dtype == "mxfp4":
            weight, inputs = from_mxfp4(codes, scales), in_mxfp4(inputs)
        elif config.quant_dtype == "mxfp8":
            weight, inputs = from_mxfp8(codes, scales), in_mxfp8(inputs)
        elif config.use_int4_w4a16 or config.use_int8_w8a16:
            bits = 4 if config.use_int4_w4a16 else 8
            codes = unpacked(codes, bits)
            zeros = torch.full(scales.shape, 2 ** (bits - 1)) if zeros is None else unpacked(zeros.T, bits).T
            weight = scaled(codes, scales) - scaled(torch.ones_like(codes), zeros * scales.float())
        elif config.quant_dtype:
            group, weight = config.block_shape and config.block_shape[1], scaled(codes, scales)
            inputs = in_8_bits(inputs, config.quant_dtype, getattr(config, f"a{part}_scale"), group)
        else:
            weight = codes.float()
        return product(inputs, weight, bias, torch.float32)


class Nvfp4WeightExperts(Experts):
    rounds_fp4_inputs = False


def find_slots(starts, positions, block_table, slots, block_size):
    requests = torch.arange(len(starts) - 1).repeat_interleave(starts.diff())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


def write_cache(keys, values, key_cache, value_cache, slots, isa, k_scale, v_scale, kv_cache_dtype):
    """A cache is [blocks, heads, positions in a block, head_dim]."""
    size = key_cache.shape[2]
    for states, cache, scale in (keys, key_cache, k_scale), (values, value_cache, v_scale):
        if kv_cache_dtype.startswith("fp8"):
            states = (states.float() / scale).clamp(-448, 448).to(FP8).view(cache.dtype)
        cache[slots // size, :, slots % size] = states[: len(slots)]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    size, window, cap = key_cache.shape[2], options["sliding_window"], options["softcap"]
    assert options["causal"] and options["alibi_slopes"] is None
    for blocks, length, start, stop in zip(block_table, seq_lens, query_start_loc, query_start_loc[1:], strict=False):
        seen = torch.arange(length)
        keys, values = (cache[blocks[seen // size], :, seen % size] for cache in (key_cache, value_cache))
        if keys.element_size() == 1:
            keys, values = keys.view(FP8).float() * options["k_scale"], values.view(FP8).float() * options["v_scale"]
        queries = query[start:stop].float().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", queries, keys.float()) * options["scale"]
        distances = seen[start - stop :, None] - seen
        is_visible = (distances >= 0) & (distances < (window if window > 0 else length))
        scores = ((scores / cap).tanh() * cap if cap else scores).where(is_visible, -torch.inf)
        output[start:stop] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values.float()).flatten(1, 2)


def _choose_linears():
    for kernels, kernel in (
        (linear._POSSIBLE_KERNELS, PackedIntegers),
        (linear._POSSIBLE_FP8_KERNELS, Fp8),
        (linear._POSSIBLE_FP8_BLOCK_KERNELS, BlockFp8),
        (linear._POSSIBLE_INT8_KERNELS, Int8),
        (linear._POSSIBLE_NVFP4_KERNELS, linear.EmulationNvFp4LinearKernel),
        (linear._POSSIBLE_MXFP4_KERNELS, Mxfp4),
        (linear._POSSIBLE_MXFP8_KERNELS, Mxfp8),
        (linear._POSSIBLE_WFP8A16_KERNELS, Fp8Weights),
    ):
        kernels[PlatformEnum.CPU] = [kernel]
    linear.MarlinNvFp4LinearKernel = Nvfp4Weights
    # As on a GPU.
    marlin_utils._query_cpu_marlin_supported_quant_types = lambda *_: [scalar_types.uint4b8, scalar_types.uint8b128]
    CompressedTensorsConfig._is_fp8_w4a8_sm90 = staticmethod(CompressedTensorsConfig._is_fp8_w4a8)
    fused_act_quant._FUSED_ACT_QUANT.clear()


def _choose_experts():
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
    from vllm.model_executor.layers.fused_moe.experts import cutlass_moe
    from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, nvfp4, unquantized

    def choosing(backend):
        return lambda *_, **__: (backend, Experts)

    def for_nvfp4(activation_key, **_):
        return nvfp4.NvFp4MoeBackend.EMULATION, Experts if activation_key else Nvfp4WeightExperts

    # Each backend is one that leaves the loaded tensors in their order.
    unquantized_fused_moe_method.select_unquantized_moe_backend = choosing(unquantized.UnquantizedMoeBackend.CPU)
    compressed_tensors_moe_w8a8_int8.select_int8_moe_backend = choosing(int8.Int8MoeBackend.TRITON)
    # Only Marlin takes a scale for each channel.
    compressed_tensors_moe_wna16.select_wna16_moe_backend = choosing(int_wna16.WNA16MoEBackend.MARLIN)
    compressed_tensors_moe_wna16.convert_to_wna16_moe_kernel_format = lambda backend, **tensors: (
        int_wna16.convert_to_wna16_moe_kernel_format(int_wna16.WNA16MoEBackend.TRITON, **tensors)
    )
    for module in compressed_tensors_moe_w8a8_fp8, modelopt:
        module.select_fp8_moe_backend = choosing(fp8.Fp8MoeBackend.TRITON)
    compressed_tensors_moe_w8a8_mxfp8.select_mxfp8_moe_backend = choosing(fp8.Fp8MoeBackend.TRITON_MXFP8)
    for module in compressed_tensors_moe_w4a4_nvfp4, modelopt:
        module.select_nvfp4_moe_backend = for_nvfp4
    cpu_moe.CPUExpertsInt4 = compressed_tensors_moe_w4a4_mxfp4.CutlassExpertsMxfp4 = Experts
    cutlass_moe.swizzle_mxfp4_scales = lambda scales, *_: scales


def install():
    _choose_linears()
    _choose_experts()
    torch.ops._C.init_cpu_memory_env = ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    torch.ops._C.compute_slot_mapping_kernel_impl = find_slots
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).flatten()
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_cache, attention
    ops.scaled_fp8_quant = lambda values, scale: ((values.float() / scale).clamp(-448, 448).to(FP8), scale)
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = staticmethod(lambda _: True)
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    # The small Llama 4 attends in chunks of 8 tokens, which must be whole blocks of the cache.
    cpu_attn.CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [cpu_attn.MultipleOf(8)])


def install_as_default():
    """For a program that knows nothing of the stand-ins."""
    install()
    vllm.LLM = partial(vllm.LLM, **WITHOUT_CUSTOM_OPS)


def build_what_cannot_run():
    """Has vLLM build sparse attention and experts without a gate, which it refuses to on a CPU, so as to load them."""
    choose, check = CpuPlatform.get_attn_backend_cls, FusedMoEConfig.__post_init__

    def without_indexer(cls, selected_backend, attn_selector_config, num_heads=None):
        return choose(selected_backend, attn_selector_config._replace(use_sparse=False, kv_cache_dtype=None), num_heads)

    def checked(config):
        # That refusal is its last statement.
        with suppress(NotImplementedError):
            check(config)

    CpuPlatform.get_attn_backend_cls, FusedMoEConfig.__post_init__ = classmethod(without_indexer), checked
    # Qwen4Exp's attention asks for FlashAttention as it is built. Its base class would then import the kernels.
    import_module("vllm.v1.attention.backends.flash_attn")
    fa_utils.is_flash_attn_varlen_func_available = lambda: True
