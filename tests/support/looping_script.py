"""A user's script that calls `ptq` with forward loops: python looping_script.py MODEL OUT"""

import json
import os
import sys
from pathlib import Path

import torch

from quantrun.errors import Refusal
from quantrun.nemo import ExportConfig, QuantizationConfig, ptq

LENGTHS = [9, 33, 17, 17, 5]
SAMPLES = [torch.randint(2, 380, (1, n), generator=torch.Generator().manual_seed(i)) for i, n in enumerate(LENGTHS)]


def scheduled_loop(model):
    """As in NeMo's scripts for vision models: one call of the schedule for each sample."""
    from megatron.core.pipeline_parallel.schedules import get_forward_backward_func

    def step(batches, model):
        return model(**next(batches)), lambda output, **_: output

    for ids in SAMPLES:
        positions = torch.arange(ids.shape[1])[None]
        batch = {"input_ids": ids.to(model.device), "position_ids": positions, "attention_mask": None, "images": None}
        get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=iter([batch]),
            model=model,
            num_microbatches=1,
            forward_only=True,
            seq_length=ids.shape[1],
            micro_batch_size=1,
            collect_non_loss_data=True,
        )


def data_parallel_loop(model):
    from megatron.core import parallel_state

    for ids in SAMPLES[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]:
        model(ids, None, None)


def quantize(model, path, loop, tp=1, pp=1):
    config = QuantizationConfig(algorithm="int8_sq")
    return ptq(model, ExportConfig(path, "nemo"), tp, pp, quantization_config=config, forward_loop=loop)


if __name__ == "__main__":
    from megatron.core import parallel_state

    model, folder, seen = sys.argv[1], Path(sys.argv[2]), {}
    for name, loop, tp, pp in [
        ("tp2-pp2", scheduled_loop, 2, 2),
        ("tp2-dp2", scheduled_loop, 2, 1),
        ("shared", data_parallel_loop, 1, 2),
    ]:
        path = quantize(model, folder / name, loop, tp, pp)
        seen[name] = [str(path), (path / "context" / "io.json").exists()]
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel(4)
    try:
        quantize(model, folder / "images", lambda model: model(SAMPLES[0], images=torch.ones(1, 3, 8, 8)), 2, 2)
    except Refusal as refusal:
        seen["refusal"] = str(refusal)
    seen["own tp"] = parallel_state.get_tensor_model_parallel_group().size()
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
