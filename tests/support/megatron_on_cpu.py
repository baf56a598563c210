"""Megatron's real GPTModel on CPU, for the judges of `nemo` checkpoints. Runs in our environment and in NeMo's."""

import json
import os
import sys
import types
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "8.0")

WITHOUT_FUSED_KERNELS = {
    "use_cpu_initialization": True,
    "apply_rope_fusion": False,
    "persist_layer_norm": False,
    "masked_softmax_fusion": False,
    "gradient_accumulation_fusion": False,
    "bias_activation_fusion": False,
    "bias_dropout_fusion": False,
    "deallocate_pipeline_outputs": False,
}
PROMPT = torch.randint(0, 380, (7, 24), generator=torch.Generator().manual_seed(0))
PIXELS = torch.randn(2, 3, 56, 56, generator=torch.Generator().manual_seed(0))


def with_images(patch_token):
    """Each tile becomes four tokens."""
    ids = PROMPT.clone()
    ids[0, 3:7] = ids[4, 10:14] = patch_token
    return ids


class CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if kwargs and kwargs.get("device") == "cuda":
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **(kwargs or {}))


def start(tp, pp=1, ep=1):
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.tensor_parallel import random

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    random.CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    # megatron-core 0.21 keys its cache of RoPE's angles by the CUDA device, so they are computed each time.
    RotaryEmbedding._get_cached_emb = lambda rope, length, offset, *_, **__: rope._get_emb_and_scale(length, offset)
    torch.set_grad_enabled(False)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)


def stand_in_for_transformer_engine():
    """modelopt 0.49 loads its Megatron plugin only beside it, and quantizes the KV cache only in its attention."""
    from megatron.core.extensions import transformer_engine
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

    linears = ["", "ColumnParallel", "RowParallel", "LayerNormColumnParallel"]
    for kind in [*linears, "ColumnParallelGrouped", "RowParallelGrouped"]:
        setattr(transformer_engine, f"TE{kind}Linear", type(f"TE{kind}Linear", (torch.nn.Module,), {}))
    # As Transformer Engine's has, and without which torch passes over a module's state.
    DotProductAttention.get_extra_state = lambda module: None
    DotProductAttention.set_extra_state = lambda module, state: None
    DotProductAttention.sharded_state_dict = lambda module, prefix="", sharded_offsets=(), metadata=None: (
        make_sharded_tensors_for_checkpoint(module.state_dict(), prefix, {}, sharded_offsets)
    )
    transformer_engine.TEDotProductAttention = DotProductAttention
    plugin = types.ModuleType("modelopt.torch.quantization.plugins.transformer_engine")
    for name in ("_QuantTEGroupedLinear", "_QuantTELayerNormLinear", "_QuantTELinear"):
        setattr(plugin, name, type(name, (), {}))
    sys.modules[plugin.__name__] = plugin


def load_weights(model, folder, prefix):
    from megatron.core import dist_checkpointing

    state = dist_checkpointing.load(model.sharded_state_dict(prefix=prefix), str(folder))
    weights = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    model.load_state_dict({name: value for name, value in weights.items() if name in model.state_dict()})


def logits_of(model):
    positions = torch.arange(PROMPT.shape[1]).expand_as(PROMPT)
    future = torch.ones(PROMPT.shape[1], PROMPT.shape[1], dtype=torch.bool).triu(1)[None, None]
    with CudaMeansCpu():
        return model.eval()(PROMPT, positions, future, runtime_gather_output=True).float()


def findings(model, can_run):
    """modelopt rounds to NVFP4 and the MX formats only on a GPU, so such a model can be restored here and not run."""
    quantizers = [part for name, part in model.named_modules() if name.endswith(("t_quantizer.0", "weight_quantizer"))]
    enabled = [(name, part) for name, part in model.named_modules() if vars(part).get("_disabled") is False]
    return {
        "logits": logits_of(model) if can_run else None,
        "quantizers": sum(vars(quantizer).get("_disabled") is False for quantizer in quantizers),
        "formats": {name: (part.num_bits, part.block_sizes) for name, part in enabled if hasattr(part, "num_bits")},
        "amaxes": {name: buffer for name, buffer in model.named_buffers() if name.endswith("_amax")},
    }


def run_tasks(functions):
    listing = Path(sys.argv[1])
    results = {
        name: functions[action](**arguments) for name, (action, arguments) in json.loads(listing.read_text()).items()
    }
    if dist.get_rank() == 0:
        torch.save(results, listing.with_suffix(".pt"))
    dist.barrier()
    dist.destroy_process_group()
