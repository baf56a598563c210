"""A user's script that calibrates Llama 4 on images, as NeMo's own does: python image_loop.py MODEL OUT"""

import sys

from quantrun.nemo import ExportConfig, QuantizationConfig, ptq
from tests.support.families import noise
from tests.support.processors import processor


def inputs():
    for number in range(4):
        yield processor("llama4")(text=["<|image|>What is this?"], images=[noise(56, 112, number)], return_tensors="pt")


def loop(model):
    from megatron.core.pipeline_parallel.schedules import get_forward_backward_func

    for sample in inputs():
        ids = sample["input_ids"]
        batch = {"input_ids": ids, "position_ids": None, "attention_mask": None, "images": sample["pixel_values"]}
        get_forward_backward_func()(
            forward_step_func=lambda batches, model: (model(**next(batches)), lambda output, **_: output),
            data_iterator=iter([batch]),
            model=model,
            num_microbatches=1,
            forward_only=True,
            seq_length=ids.shape[1],
            micro_batch_size=1,
            collect_non_loss_data=True,
        )


if __name__ == "__main__":
    config = QuantizationConfig(algorithm="fp8", enable_kv_cache=False)
    ptq(sys.argv[1], ExportConfig(sys.argv[2], "nemo", dtype="bf16"), 2, quantization_config=config, forward_loop=loop)
