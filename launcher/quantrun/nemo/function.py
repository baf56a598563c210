"""`ptq`, as a script calls it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantrun.nemo.configs import ExportConfig, QuantizationConfig, Request


def ptq(
    model_path: str,
    export_config: ExportConfig,
    calibration_tp: int = 1,
    calibration_pp: int = 1,
    num_layers_in_first_pipeline_stage: int | None = None,
    num_layers_in_last_pipeline_stage: int | None = None,
    devices: int | None = None,
    num_nodes: int | None = None,
    quantization_config: QuantizationConfig | None = None,
    forward_loop: Callable[[Any], Any] | None = None,
    legacy_ckpt: bool = False,
    trust_remote_code: bool = False,
    calibration_ep: int = 1,
    tokenizer_path: str | None = None,
) -> Path:
    """Quantize a NeMo or Hugging Face model, and return the export path once the checkpoint is there.

    Under torchrun, every rank calls it. Otherwise it starts the ranks itself. It raises `quantrun.errors.Refusal`
    for a job that cannot work, `RunFailure` for one that failed, and `Stopped` for one that was told to stop.
    """
    from quantrun.nemo.running import run_request

    request = Request(
        model_path,
        export_config,
        quantization_config or QuantizationConfig(),
        calibration_tp,
        calibration_pp,
        calibration_ep,
        num_layers_in_first_pipeline_stage,
        num_layers_in_last_pipeline_stage,
        devices,
        num_nodes,
        tokenizer_path,
        legacy_ckpt,
        trust_remote_code,
    )
    run_request(request, forward_loop)
    return Path(export_config.path)
