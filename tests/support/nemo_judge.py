"""Real NeMo, on two ranks in its own environment: python nemo_judge.py TASKS.json"""

import dataclasses
from pathlib import Path

import torch
from megatron_on_cpu import (
    WITHOUT_FUSED_KERNELS,
    CudaMeansCpu,
    findings,
    load_weights,
    logits_of,
    run_tasks,
    start,
)


def built(model):
    for name, value in WITHOUT_FUSED_KERNELS.items():
        setattr(model.config, name, value)
    with CudaMeansCpu():
        model.configure_model()
    return model.module


def write(folder, tokenizer, model_class, config_class, settings, tp, pp, per_layer):
    """Random weights, their logits on one rank, and a checkpoint of them that is saved on the given layout."""
    from megatron.core import dist_checkpointing
    from nemo import lightning
    from nemo.collections import llm
    from nemo.collections.common.tokenizers.huggingface.auto_tokenizer import AutoTokenizer
    from nemo.lightning.io.pl import TrainerContext
    from transformers import GenerationConfig

    def make(**layout):
        generation = GenerationConfig(eos_token_id=[1, 2])
        arguments = {**settings, **layout, "params_dtype": torch.float32, "pipeline_dtype": torch.float32}
        config = getattr(llm, config_class)(**arguments, apply_rope_fusion=False, generation_config=generation)
        return getattr(llm, model_class)(config, tokenizer=AutoTokenizer(tokenizer))

    def save(model, weights):
        weights.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(model.sharded_state_dict(prefix="module."), str(weights))

    folder = Path(folder)
    start(tp=1)
    whole = built(make())
    torch.manual_seed(0)
    for name, parameter in whole.named_parameters():
        parameter.log_normal_(0, 0.5) if "norm" in name else parameter.normal_(std=0.1)
    logits = logits_of(whole)
    save(whole, folder.with_suffix(".whole"))
    start(tp, pp)
    model = make(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp)
    load_weights(built(model), folder.with_suffix(".whole"), "module.")
    model.config.hetereogenous_dist_checkpoint = per_layer
    save(model.module, folder / "weights")
    if torch.distributed.get_rank() == 0:
        context = TrainerContext(model, lightning.Trainer(accelerator="cpu"), extra={})
        context.io_dump(folder / "context", yaml_attrs=["model"])
    return logits


def restore(folder, tp, can_run=True):
    """The steps of NeMo's MegatronStrategy.load_checkpoint, whose trainer needs a GPU."""
    from megatron.core import dist_checkpointing
    from nemo.collections.llm.modelopt.model_utils import restore_modelopt_state
    from nemo.lightning.io import load_context

    start(tp)
    model = load_context(folder, subpath="model")
    model.config.tensor_model_parallel_size = tp
    gpt = built(model)
    restore_modelopt_state(gpt, folder)
    load_weights(gpt, Path(folder, "weights"), "module.")
    stored = dist_checkpointing.load_plain_tensors(f"{folder}/weights")
    for number, layer in enumerate(gpt.decoder.layers):
        key = f"module.decoder.layers.{number}.self_attention.core_attention.{{}}_bmm_quantizer._amax"
        if key.format("k") in stored:
            _round_the_cache(layer.self_attention.core_attention, *(stored[key.format(kind)] for kind in "kv"))
    return {
        **findings(gpt, can_run),
        "ids": model.tokenizer.text_to_ids("A quiet harbour"),
        "eos": model.config.generation_config.eos_token_id,
    }


def _round_the_cache(attention, key_amax, value_amax):
    """modelopt 0.37 has no quantizers there, so its FP8 rounding is applied by hand with the stored amax."""
    from modelopt.torch.quantization.tensor_quant import fp8_eager

    def rounded(module, inputs):
        query, key, value, *rest = inputs
        key, value = (fp8_eager(x.clamp(-amax, amax), amax) for x, amax in ((key, key_amax), (value, value_amax)))
        return query, key, value, *rest

    attention.register_forward_pre_hook(rounded)


def class_defaults(names):
    from nemo.collections.llm.gpt.model import llama, llama_nemotron, mistral, mixtral, qwen2, qwen3

    def default(field):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        return value if isinstance(value, int | float | str | list | None) else getattr(value, "__name__", "")

    modules = llama, llama_nemotron, mistral, mixtral, qwen2, qwen3
    classes = {name: member for module in modules for name, member in vars(module).items()}
    return {name: {field.name: default(field) for field in dataclasses.fields(classes[name])} for name in names}


if __name__ == "__main__":
    run_tasks(globals())
