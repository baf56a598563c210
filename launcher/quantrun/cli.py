"""The command line. Imports no torch, so that help and refusals are instant."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from quantrun import __version__
from quantrun.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from quantrun.errors import QuantrunError, Refusal, RunFailure, Stopped
from quantrun.formats import FORMATS
from quantrun.job_file import build_job, parse_assignments, read_settings
from quantrun.launching.ending import end_with
from quantrun.launching.start import start
from quantrun.output import OutputFolder
from quantrun.planning.memory import describe_bytes
from quantrun.sources.source import find_model, open_source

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
    "inference_tp": "output.inference_tp",
    "inference_pp": "output.inference_pp",
    "output": "output.dir",
    "overwrite": "output.overwrite",
}


def _flag(metavar: str, description: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, show_default=False)


Formats = Annotated[str | None, _flag("A,B", f"Checkpoint formats: {', '.join(FORMATS)}.", "--format")]
InferenceTp = Annotated[str | None, _flag("N", "The tensor-parallel size at which the result is served.")]
InferencePp = Annotated[str | None, _flag("N", "The pipeline-parallel size at which the result is served.")]
JobFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A job's output folder.")]


def _overrides(context: typer.Context) -> dict[str, Any]:
    given = {name: value for name, value in context.params.items() if value not in (None, False, ())}
    flags = {key: given[name] for name, key in FLAG_KEYS.items() if name in given}
    return {**parse_assignments(given.get("assignments", ())), **flags}


@contextmanager
def _ending_on_errors(if_stopped: str) -> Iterator[None]:
    try:
        yield
    except QuantrunError as error:
        end_with(error)
    except OSError as error:
        end_with(RunFailure(f"cannot use {error.filename!s:.300}: {error.strerror}."))
    except KeyboardInterrupt:
        end_with(Stopped(if_stopped))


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
    formats: Formats = None,
    inference_tp: InferenceTp = None,
    inference_pp: InferencePp = None,
    output: Annotated[str | None, _flag("DIR", "The folder for checkpoints, report and logs.")] = None,
    overwrite: Annotated[bool, _flag("", "Replace the results in the output folder.", "--overwrite")] = False,
    assignments: Annotated[list[str] | None, _flag("SECTION.KEY=VALUE", "Set any job key.", "--set")] = None,
) -> None:
    """Calibrate, quantize and export a model.

    Starts as many ranks as the layout needs, or joins those that torchrun started.
    """
    with _ending_on_errors("the job was stopped. Run it again to continue from its finished layers."):
        overrides = _overrides(context)
        if algorithm:  # It names a scheme and a method, so it replaces those of the file.
            overrides = {"quantization.scheme": None, "quantization.method": None, **overrides}
        start(build_job(read_settings(job_file) if job_file else {}, overrides))


@app.command()
def export(
    context: typer.Context,
    folder: JobFolder,
    formats: Formats = None,
    algorithm: Annotated[str | None, _flag("A,B", "Some of the job's algorithms. Default: all.")] = None,
    inference_tp: InferenceTp = None,
    inference_pp: InferencePp = None,
    model: Annotated[str | None, _flag("DIR", "Where the job's model is now, if it has moved.")] = None,
    overwrite: Annotated[bool, _flag("", "Replace a checkpoint that is there.", "--overwrite")] = False,
    assignments: Annotated[list[str] | None, _flag("output.KEY=VALUE", "Set any output key.", "--set")] = None,
) -> None:
    """Write more formats from a job's journal, on the CPU and without calibrating again.

    What is not given is as in the job.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _ending_on_errors("the export was stopped. Run it again to continue from its finished shards."):
        OutputFolder.existing(folder)
        from quantrun.run.later import export_later

        export_later(folder, _overrides(context))


@app.command()
def verify(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A checkpoint folder, from any tool.")],
    model: Annotated[
        str | None, _flag("NAME|DIR", "Its source, to compare every weight with.", "--model", "--source")
    ] = None,
    as_json: Annotated[bool, _flag("", "Print the findings as JSON.", "--json")] = False,
) -> None:
    """Read a checkpoint as a server would. Exits with 1 if it has a fault."""
    with _ending_on_errors("the verification was stopped."):
        if not (path / "config.json").exists() and not any(path.glob("*.safetensors")):
            inside = sorted(
                str(config.parent) for depth in ("*", "*/*") for config in path.glob(f"{depth}/config.json")
            )
            hint = f" Give one of {', '.join(inside[:8])}." if inside else ""
            raise Refusal(f"{path} is not a checkpoint folder: it has neither config.json nor weights.{hint}")
        section = build_job({}, {"model.source": model, "output.dir": "."}).model if model is not None else None
        source = open_source(section, find_model(section)) if section else None
        from quantrun.verification.verify import verify_checkpoint

        findings = verify_checkpoint(path, source)
        if as_json:
            print(json.dumps(findings.as_json(), indent=2))
        else:
            print(findings.describe(), file=sys.stderr)
        raise typer.Exit(1 if findings.faults else 0)


@app.command()
def clean(folder: JobFolder) -> None:
    """Remove a finished job's journal. Its checkpoints stay, but no more can be exported."""
    with _ending_on_errors("cleaning was stopped. Run it again."):
        print(f"Freed {describe_bytes(OutputFolder.existing(folder).clean())}.", file=sys.stderr)


def main() -> None:
    app(prog_name="quantrun")
