"""Real NeMo on Mixtral and Llama 4, on two ranks in its own environment: python nemo_experts_judge.py TASKS.json

The layers are those that NeMo builds for modelopt. Megatron's own norms and linears stand in for Transformer
Engine's, and in the vision tower they are saved under the names that NeMo's converter has for those.
"""

from functools import partial
from pathlib import Path

import torch
from megatron_on_cpu import (
    PIXELS,
    PROMPT,
    WITHOUT_FUSED_KERNELS,
    CudaMeansCpu,
    load_weights,
    run_tasks,
    start,
    with_images,
)


def _configs(config):
    parts = ("language_transformer_config", "vision_transformer_config", "vision_projection_config")
    return [getattr(config, part) for part in parts] if hasattr(config, parts[0]) else [config]


def _built(model, tp, ep=1):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.post_training.modelopt.gpt import model_specs
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.torch_norm import WrappedTorchNorm
    from nemo.collections.llm.gpt.model.llama4_utils import get_llama4_layer_spec
    from nemo.collections.vlm.llama4.model import vision as llama4
    from nemo.collections.vlm.mllama.model import vision
    from nemo.collections.vlm.vision import base

    model_specs.Norm, moe_utils.te_general_gemm = WrappedTorchNorm, None
    vision.TEColumnParallelLinear = base.TEColumnParallelLinear = ColumnParallelLinear
    base.TERowParallelLinear = RowParallelLinear
    text, *seeing = _configs(model.config)

    def layers(config):
        spec = model_specs.get_gpt_modelopt_spec(config, local_core_attention=True, remap_te_layernorm=True)
        return get_llama4_layer_spec(config, gpt_decoder_block_spec=spec) if hasattr(config, "qk_l2_norm") else spec

    text.transformer_layer_spec = layers
    if seeing:
        tower = seeing[0]
        tower.init_method = tower.output_layer_init_method = text.init_method
        tower.ln_pre_impl = tower.ln_post_impl = WrappedTorchNorm
        tower.transformer_layer_spec = get_gpt_layer_local_spec()
        tower.transformer_layer_spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
        # The tower's adapter makes its own config.
        projector_settings = {"use_cpu_initialization": True, "gradient_accumulation_fusion": False}
        llama4.MultimodalProjectorConfig = partial(base.MultimodalProjectorConfig, **projector_settings)
    sizes = {"tensor_model_parallel_size": tp, "expert_tensor_parallel_size": tp, "expert_model_parallel_size": ep}
    on_cpu = {"moe_shared_expert_overlap": False, "moe_token_dispatcher_type": "allgather", "bf16": False}
    for config in (model.config, text, *seeing):
        vars(config).update(WITHOUT_FUSED_KERNELS | on_cpu | sizes, params_dtype=torch.float32)
    with CudaMeansCpu():
        model.configure_model()
    return model.module


def _logits(model):
    positions = torch.arange(PROMPT.shape[1]).expand_as(PROMPT)
    future = torch.ones(PROMPT.shape[1], PROMPT.shape[1], dtype=torch.bool).triu(1)[None, None]
    inputs = {"input_ids": PROMPT}
    if hasattr(model, "vision_model"):
        inputs = {"input_ids": with_images(model.tokenizer.token_to_id("<|patch|>")), "images": PIXELS}
    with CudaMeansCpu():
        return model.eval()(**inputs, position_ids=positions, attention_mask=future, runtime_gather_output=True)


def _model(tokenizer, config_class, settings, tower):
    from nemo.collections import llm, vlm
    from nemo.collections.common.tokenizers.huggingface.auto_tokenizer import AutoTokenizer

    config = getattr(llm, config_class)(**settings, params_dtype=torch.float32, bf16=False, apply_rope_fusion=False)
    if not tower:
        return (llm.MixtralModel if "Mixtral" in config_class else llm.LlamaModel)(
            config, tokenizer=AutoTokenizer(tokenizer)
        )
    projection = vlm.MultimodalProjectorConfig(
        projector_type="mcore_affine",
        input_size=tower["output_dim"],
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.hidden_size,
        bias=False,
        bias_activation_fusion=False,
    )
    whole = vlm.Llama4ScoutExperts16Config(
        language_transformer_config=config,
        vision_transformer_config=vlm.Llama4VisionConfig(**tower),
        vision_projection_config=projection,
    )
    return vlm.Llama4OmniModel(whole, tokenizer=AutoTokenizer(tokenizer))


def write(folder, tokenizer, config_class, settings, tp, ep, tower=None, apart=False):
    """Random weights, their logits on one rank, and a checkpoint of them that is saved on the given layout."""
    from megatron.core import dist_checkpointing
    from nemo import lightning
    from nemo.lightning.io.pl import TrainerContext

    def save(module, weights, **metadata):
        weights.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(module.sharded_state_dict(prefix="module.", metadata=metadata), str(weights))

    folder = Path(folder)
    start(tp=1)
    whole = _built(_model(tokenizer, config_class, settings, tower), tp=1)
    torch.manual_seed(0)
    for name, parameter in whole.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.log_normal_(0, 0.5) if is_gain else parameter.normal_(std=0.1)
    logits = _logits(whole)
    save(whole, folder.with_suffix(".whole"))
    start(tp, ep=ep)
    model = _model(tokenizer, config_class, settings, tower)
    load_weights(_built(model, tp, ep), folder.with_suffix(".whole"), "module.")
    save(model.module, folder / "weights", singleton_local_shards=apart)
    if torch.distributed.get_rank() == 0:
        context = TrainerContext(model, lightning.Trainer(accelerator="cpu"), extra={})
        context.io_dump(folder / "context", yaml_attrs=["model"])
    return logits


def restore(folder, tp, ep=1):
    """The steps of NeMo's MegatronStrategy.load_checkpoint, whose trainer needs a GPU."""
    from nemo.collections.llm.modelopt.model_utils import restore_modelopt_state
    from nemo.lightning.io import load_context

    start(tp, ep=ep)
    module = _built(load_context(folder, subpath="model"), tp, ep)
    restore_modelopt_state(module, folder)
    load_weights(module, Path(folder, "weights"), "module.")
    enabled = [name for name, part in module.named_modules() if vars(part).get("_disabled") is False]
    return {"logits": _logits(module), "quantizers": enabled, "weights": dict(module.named_parameters())}


if __name__ == "__main__":
    run_tasks(globals())
