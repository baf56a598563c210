"""`quantrun ptq`: the flags of NeMo's PTQ scripts."""

from typing import Annotated

import typer

from quantrun.cli.flags import flag
from quantrun.config.file import parse_assignments
from quantrun.errors import Refusal
from quantrun.launch.exiting import ending_on_errors
from quantrun.launch.start import start
from quantrun.nemo.configs import ExportConfig, QuantizationConfig, Request
from quantrun.nemo.translation import in_nemos_words, job_of
from quantrun.plan.plan import make_plan, plan_model
from quantrun.process.environment import is_first_process


def _nemo(description: str, *names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*names, help=description)
    return option


def ptq(
    nemo_checkpoint: Annotated[str, _nemo("A NeMo or Hugging Face model.", "-nc", "--nemo_checkpoint")],
    model_id: Annotated[str | None, _nemo("A hub name or folder with the tokenizer.", "--model_id")] = None,
    decoder_type: Annotated[str | None, _nemo("For trtllm. Default: the model type's.", "--decoder_type")] = None,
    calibration_tp: Annotated[int, _nemo("Tensor-parallel size.", "-ctp", "--calibration_tp", "--calib_tp")] = 1,
    calibration_pp: Annotated[int, _nemo("Pipeline-parallel size.", "-cpp", "--calibration_pp", "--calib_pp")] = 1,
    calibration_ep: Annotated[int, _nemo("Expert-parallel size.", "-cep", "--calibration_ep", "--calib_ep")] = 1,
    first_stage: Annotated[int | None, _nemo("Default: even.", "--num_layers_in_first_pipeline_stage")] = None,
    last_stage: Annotated[int | None, _nemo("Default: even.", "--num_layers_in_last_pipeline_stage")] = None,
    inference_tp: Annotated[int, _nemo("The serving TP.", "-itp", "--inference_tp", "--tensor_parallelism_size")] = 1,
    inference_pp: Annotated[int, _nemo("The serving PP.", "-ipp", "--inference_pp", "--pipeline_parallelism_size")] = 1,
    devices: Annotated[int | None, _nemo("Ranks on each node. Those beyond TP x PP are DP ranks.", "--devices")] = None,
    num_nodes: Annotated[int | None, _nemo("Nodes that srun or torchrun started.", "-nodes", "--num_nodes")] = None,
    export_path: Annotated[
        str | None, _nemo("The checkpoint's folder. Default: as in NeMo.", "-out", "--export_path", "--output_path")
    ] = None,
    export_format: Annotated[str, _nemo("trtllm, nemo or hf.", "--export_format")] = ExportConfig.export_format,
    algorithm: Annotated[str, _nemo("One of NeMo's, or of 'quantrun run'.", "-algo", "--algorithm")] = "fp8",
    awq_block_size: Annotated[
        int, _nemo("Weights per scale, for AWQ.", "-awq_bs", "--awq_block_size")
    ] = QuantizationConfig.awq_block_size,
    sq_alpha: Annotated[float, _nemo("SmoothQuant's exponent.", "--sq_alpha")] = QuantizationConfig.sq_alpha,
    enable_kv_cache: Annotated[
        bool | None, _nemo("Default: on, but for int8 and no_quant.", "--enable_kv_cache/--disable_kv_cache")
    ] = None,
    kv_cache_qformat: Annotated[
        str, _nemo("fp8, nvfp4 or int8.", "--kv_cache_qformat")
    ] = QuantizationConfig.kv_cache_qformat,
    dtype: Annotated[str, _nemo("16 or bf16, for unquantized tensors.", "-dt", "--dtype")] = "bf16",
    batch_size: Annotated[
        int, _nemo("Samples in a micro-batch.", "-bs", "--batch_size")
    ] = QuantizationConfig.calibration_batch_size,
    seq_len: Annotated[
        int, _nemo("Tokens in a sample, at most.", "-sl", "--seq_len")
    ] = QuantizationConfig.calibration_seq_len,
    samples: Annotated[
        int, _nemo("Samples to calibrate on.", "-calib_size", "--calibration_dataset_size")
    ] = QuantizationConfig.calibration_dataset_size,
    data: Annotated[
        str, _nemo("As --data of 'quantrun run'.", "-calib_ds", "--calibration_dataset")
    ] = QuantizationConfig.calibration_dataset,
    generate_sample: Annotated[bool, _nemo("Show both models' answer to a prompt.", "--generate_sample")] = False,
    trust_remote_code: Annotated[bool, _nemo("Let the tokenizer run its own code.", "--trust_remote_code")] = False,
    legacy_ckpt: Annotated[bool, _nemo("Report surplus tensors and go on.", "--legacy_ckpt")] = False,
    overwrite: Annotated[bool, _nemo("Replace an earlier checkpoint of quantrun's.", "--overwrite")] = False,
    assignments: Annotated[list[str] | None, flag("SECTION.KEY=VALUE", "Set any job key.", "--set")] = None,
) -> None:
    """Quantize with the flags of NeMo's PTQ script.

    The checkpoint goes to the export path. Its report, logs and journal go beside it, to PATH.quantrun.
    """
    with ending_on_errors():
        if export_path == "":
            raise Refusal("--export_path is empty. Name a folder, or leave it out.")
        is_engine = export_format == "trtllm"
        usual = f"qnemo_{algorithm}_tp{inference_tp}_pp{inference_pp}" if is_engine else f"{export_format}_{algorithm}"
        export = ExportConfig(
            export_path or usual,
            export_format,
            dtype,
            decoder_type,
            inference_tp,
            inference_pp,
            generate_sample,
            overwrite,
        )
        quantization = QuantizationConfig(
            algorithm, awq_block_size, sq_alpha, enable_kv_cache, kv_cache_qformat, data, samples, batch_size, seq_len
        )
        layout = calibration_tp, calibration_pp, calibration_ep, first_stage, last_stage, devices, num_nodes
        request = Request(nemo_checkpoint, export, quantization, *layout, model_id, legacy_ckpt, trust_remote_code)
        with in_nemos_words():
            job = job_of(request, parse_assignments(assignments or ()))
            if is_first_process():
                make_plan(job, "queue", plan_model(job))
            start(job)
