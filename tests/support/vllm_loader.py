"""Runs in vLLM's own environment: builds each checkpoint's model on the CPU and fills it with vLLM's loader.

Usage: python vllm_loader.py RESULTS.json CHECKPOINT...
"""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")


def load(checkpoint, store):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    arguments = EngineArgs(
        checkpoint, skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, kv_cache_dtype="bfloat16"
    )
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        # The experts' group is made only for a model that has them.
        destroy_model_parallel()
        ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(config.model_config.dtype):
            model = initialize_model(config)
        filled = model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
    parameters = dict(model.named_parameters())
    return {
        "quantization": config.model_config.quantization,
        "filled": sorted(filled),
        "unfilled": sorted(parameters.keys() - filled),
        "dtypes": {name: str(parameter.dtype) for name, parameter in parameters.items()},
    }


if __name__ == "__main__":
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for checkpoint in sys.argv[2:]:
            try:
                results[checkpoint] = load(checkpoint, Path(scratch, "store"))
            except Exception as error:
                results[checkpoint] = {"error": repr(error), "traceback": traceback.format_exc()}
    Path(sys.argv[1]).write_text(json.dumps(results))
