"""`ptq` as a step of a NeMo-Run experiment. It needs only NeMo-Run, so it also imports in NeMo's own environment."""

import shlex
import sys
from dataclasses import asdict
from typing import Annotated, Any, Optional

import nemo_run as run

from quantrun.nemo import function
from quantrun.nemo.configs import ExportConfig, QuantizationConfig, Request

# The one form in which NeMo-Run's command line can fill in an optional config.
_OptionalQuantization = Annotated[Optional[QuantizationConfig], run.Config[QuantizationConfig]]
# The flags whose names are not those of their fields.
_FLAGS = {
    "model_path": "nemo_checkpoint",
    "tokenizer_path": "model_id",
    "path": "export_path",
    "calibration_batch_size": "batch_size",
    "calibration_seq_len": "seq_len",
}


def ptq_task(
    model_path: str,
    export_config: ExportConfig,
    *,
    quantization_config: QuantizationConfig | None = None,
    python: str = sys.executable,
    **arguments: Any,
) -> run.Script:
    """A task for `Experiment.add`. It takes `ptq`'s arguments except the forward loop, and checks no path.

    `python` is the interpreter that has quantrun, where the task runs.
    """
    request = Request(model_path, export_config, quantization_config or QuantizationConfig(), **arguments)
    values = asdict(request)
    values |= values.pop("export_config") | values.pop("quantization_config")
    values |= {"algorithm": values["algorithm"] or "no_quant", "disable_kv_cache": values["enable_kv_cache"] is False}
    flags = [
        f"--{_FLAGS.get(name, name)}" + ("" if value is True else f"={value}")
        for name, value in values.items()
        if value is not None and value is not False
    ]
    # NeMo-Run passes a script's arguments through a shell unquoted, but writes inline text to a file as it is.
    # The variables are unset so that another environment's packages cannot take the place of this one's.
    return run.Script(
        inline=f"unset PYTHONPATH PYTHONHOME\nexec {shlex.join([python, '-P', '-m', 'quantrun', 'ptq', *flags])}\n"
    )


@run.cli.entrypoint(name="ptq", namespace="quantrun")  # type: ignore[untyped-decorator]
def ptq(
    model_path: str,
    export_config: ExportConfig,
    calibration_tp: int = 1,
    calibration_pp: int = 1,
    calibration_ep: int = 1,
    num_layers_in_first_pipeline_stage: Optional[int] = None,
    num_layers_in_last_pipeline_stage: Optional[int] = None,
    devices: Optional[int] = None,
    num_nodes: Optional[int] = None,
    quantization_config: _OptionalQuantization = None,
    tokenizer_path: Optional[str] = None,
    legacy_ckpt: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Quantize a model with quantrun, given the arguments of 'nemo llm ptq'."""
    function.ptq(**locals())
