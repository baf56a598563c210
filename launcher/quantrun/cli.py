"""The command line. Imports no torch, so that help and refusals are instant."""

from pathlib import Path
from typing import Annotated, Any

import typer

from quantrun import __version__
from quantrun.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from quantrun.errors import QuantrunError, Stopped
from quantrun.job import FORMATS
from quantrun.job_file import build_job, parse_assignments, read_settings
from quantrun.launching.ending import end_with
from quantrun.launching.start import start

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

# The job key that each flag sets. Values stay text until the job reads them, as they do in a file.
FLAG_KEYS = {
    "model": "model.source",
    "dtype": "model.dtype",
    "trust_remote_code": "model.trust_remote_code",
    "algorithm": "quantization.algorithm",
    "group_size": "quantization.group_size",
    "kv_cache": "quantization.kv_cache",
    "ignore": "quantization.ignore",
    "data": "data.source",
    "samples": "data.samples",
    "seq_len": "data.seq_len",
    "batch_size": "data.batch_size",
    "seed": "data.seed",
    "tp": "parallel.tp",
    "pp": "parallel.pp",
    "dp": "parallel.dp",
    "formats": "output.formats",
    "output": "output.dir",
    "overwrite": "output.overwrite",
}


def _flag(metavar: str, description: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, show_default=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"quantrun {__version__}")
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Quantize a trained model on any number of GPUs."""


@app.command()
def run(
    context: typer.Context,
    job_file: Annotated[Path | None, typer.Argument(help="A YAML or JSON job. Flags override it.")] = None,
    model: Annotated[str | None, _flag("NAME|DIR", "A Hugging Face hub name or a model folder.")] = None,
    dtype: Annotated[str | None, _flag("DTYPE", "bfloat16, float16 or float32. Default: the model's.")] = None,
    trust_remote_code: Annotated[bool, _flag("", "Let the tokenizer run its own code.", "--trust-remote-code")] = False,
    algorithm: Annotated[
        str | None, _flag("A,B", f"From {', '.join(ALGORITHMS)}. Default: {DEFAULT_ALGORITHM}.")
    ] = None,
    group_size: Annotated[
        str | None, _flag("N", "Weights per scale, or 'channel'. Default: 128, 64 or 32, as fits.")
    ] = None,
    kv_cache: Annotated[str | None, _flag("FORMAT", "Add KV cache scales: fp8, int8 or none.")] = None,
    ignore: Annotated[list[str] | None, _flag("PATTERN", "Linears to leave as they are: a glob or re:REGEX.")] = None,
    data: Annotated[str | None, _flag("FILE", "Calibration data, as plain text or JSON Lines.")] = None,
    samples: Annotated[str | None, _flag("N", "Samples to calibrate on. Default: 512.")] = None,
    seq_len: Annotated[str | None, _flag("N", "Tokens in a sample, at most. Default: 512.")] = None,
    batch_size: Annotated[str | None, _flag("N", "Samples in a micro-batch. Default: 4.")] = None,
    seed: Annotated[str | None, _flag("N", "Decides which samples are drawn. Default: 0.")] = None,
    tp: Annotated[str | None, _flag("N", "Tensor-parallel size. Default: 1.")] = None,
    pp: Annotated[str | None, _flag("N", "Pipeline-parallel size. Default: 1.")] = None,
    dp: Annotated[str | None, _flag("N", "Data-parallel size. Default: all remaining GPUs.")] = None,
    formats: Annotated[str | None, _flag("A,B", f"Checkpoint formats: {', '.join(FORMATS)}.", "--format")] = None,
    output: Annotated[str | None, _flag("DIR", "The folder for checkpoints, report and logs.")] = None,
    overwrite: Annotated[bool, _flag("", "Replace the results in the output folder.", "--overwrite")] = False,
    assignments: Annotated[list[str] | None, _flag("SECTION.KEY=VALUE", "Set any job key.", "--set")] = None,
) -> None:
    """Calibrate, quantize and export a model.

    Starts as many ranks as the layout needs, or joins those that torchrun started.
    """
    flags = {
        key: context.params[name] for name, key in FLAG_KEYS.items() if context.params[name] not in (None, False, ())
    }
    try:
        overrides = {**parse_assignments(assignments or ()), **flags}
        if algorithm:  # It names a scheme and a method, so it replaces those of the file.
            overrides = {"quantization.scheme": None, "quantization.method": None, **overrides}
        start(build_job(read_settings(job_file) if job_file else {}, overrides))
    except QuantrunError as error:
        end_with(error)
    except KeyboardInterrupt:
        end_with(Stopped("the job was stopped. Run it again to continue from its finished layers."))


def main() -> None:
    app(prog_name="quantrun")
