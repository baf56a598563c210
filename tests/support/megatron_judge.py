"""The installed megatron-core and modelopt, on two ranks: python megatron_judge.py TASKS.json"""

from pathlib import Path

import torch
import yaml
from megatron_on_cpu import (
    WITHOUT_FUSED_KERNELS,
    CudaMeansCpu,
    findings,
    load_weights,
    run_tasks,
    stand_in_for_transformer_engine,
    start,
)


def gpt_model(folder, tp):
    """As context/model.yaml describes it."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    described = yaml.safe_load(Path(folder, "context", "model.yaml").read_text())["config"]
    sizes = "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"
    config = TransformerConfig(
        **{name: described[name] for name in (*sizes, "layernorm_epsilon", "add_bias_linear")},
        **WITHOUT_FUSED_KERNELS,
        add_qkv_bias="Qwen2" in described["_target_"],
        qk_layernorm="Qwen3" in described["_target_"],
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        tensor_model_parallel_size=tp,
        perform_initialization=True,
    )
    with CudaMeansCpu():
        return GPTModel(
            config,
            get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm"),
            described["vocab_size"],
            described["seq_length"],
            share_embeddings_and_output_weights=described["share_embeddings_and_output_weights"],
            position_embedding_type="rope",
            rotary_base=described["rotary_base"],
            rope_scaling="scale_factor" in described,
            rope_scaling_factor=described.get("scale_factor", 8.0),
        )


def restore(folder, tp, can_run=True):
    from modelopt.torch.opt.plugins import restore_sharded_modelopt_state

    start(tp)
    model = gpt_model(folder, tp)
    if Path(folder, "megatron").exists():
        restore_sharded_modelopt_state([model], f"{folder}/megatron")
        load_weights(model, Path(folder, "megatron"), "")
    else:
        load_weights(model, Path(folder, "weights"), "module.")
    return findings(model, can_run)


def save_as_bridge(folder, destination, tp, apart):
    """The weights as Megatron-Bridge has them saved: without a prefix, and beside the optimizer's state."""
    from megatron.core import dist_checkpointing

    start(tp)
    model = gpt_model(folder, tp)
    load_weights(model, Path(folder, "weights"), "module.")
    metadata = {"singleton_local_shards": apart, "non_homogeneous_layers": apart}
    moment = dist_checkpointing.ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.decoder.final_layernorm.weight", torch.ones(4), replica_id=torch.distributed.get_rank()
    )
    Path(destination).mkdir(parents=True, exist_ok=True)
    state = {"model": model.sharded_state_dict(metadata=metadata), "optimizer": moment, "iteration": 7}
    dist_checkpointing.save(state, destination)


if __name__ == "__main__":
    stand_in_for_transformer_engine()
    run_tasks(globals())
