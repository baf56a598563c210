"""A NeMo-Run experiment of two steps: one that leaves a NeMo checkpoint, and quantrun's.

    python examples/nemo_run_experiment.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data demo_corpus

So that it runs anywhere, the first step only converts the model. Put your fine-tuning recipe in its place.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import nemo_run as run

from quantrun.nemo import ExportConfig, QuantizationConfig
from quantrun.nemo.recipe import ptq_task


def executor(arguments: argparse.Namespace, ranks: int) -> Any:
    if arguments.partition is None:
        return run.LocalExecutor(launcher="torchrun", ntasks_per_node=ranks)
    return run.SlurmExecutor(
        account=arguments.account,
        partition=arguments.partition,
        nodes=ranks,
        ntasks_per_node=1,
        gpus_per_node=arguments.gpus_per_node,
        time="00:30:00",
        launcher="torchrun",
        packager=run.Packager(),
        tunnel=run.LocalTunnel(job_dir=""),
    )


def main(arguments: argparse.Namespace) -> int:
    trained, quantized = (str(arguments.output.absolute() / name) for name in ("trained", "quantized"))
    fine_tune = ptq_task(
        arguments.model,
        ExportConfig(trained, export_format="nemo"),
        quantization_config=QuantizationConfig(algorithm=None),
        python=arguments.python,
    )
    quantize = ptq_task(
        trained,
        ExportConfig(quantized, export_format="hf"),
        quantization_config=QuantizationConfig("fp8", calibration_dataset=str(arguments.data.absolute())),
        calibration_pp=2,
        python=arguments.python,
    )
    with run.Experiment("quantrun-example") as experiment:
        first = experiment.add(fine_tune, executor=executor(arguments, 1), name="fine_tune")
        experiment.add(quantize, executor=executor(arguments, 2), name="quantize", dependencies=[first])
        experiment.run()
    # NeMo-Run does not raise for a step that failed.
    states = {job.id: job.state.name for job in experiment.jobs}
    print(states)
    return int(set(states.values()) != {"SUCCEEDED"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a hub name or an absolute path")
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--output", type=Path, default=Path("out"))
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has quantrun's dependencies")
    parser.add_argument("--partition", help="run on Slurm, which must have accounting, instead of here")
    parser.add_argument("--account", default="")
    parser.add_argument("--gpus-per-node", type=int)
    sys.exit(main(parser.parse_args()))
