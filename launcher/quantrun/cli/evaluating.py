"""`quantrun eval`: a checkpoint against its source."""

from pathlib import Path
from typing import Annotated

import typer

from quantrun.cli.flags import AsJson, MaxIncrease, MaxKl, flag, overrides_from
from quantrun.cli.results import check_is_checkpoint
from quantrun.errors import Refusal
from quantrun.job_file import build_job, read_settings
from quantrun.launching.ending import ending_on_errors
from quantrun.launching.errand import Evaluation
from quantrun.launching.start import start

_SAMPLES = 32
_WITH_AN_EFFECT = (
    "model.",
    "data.",
    "evaluation.max_",
    *(f"parallel.{key}" for key in ("tp", "pp", "dp", "timeout_minutes", "connect_minutes")),
    *(f"engine.{key}" for key in ("device", "compute_dtype", "boundary_memory", "spill_dir")),
)


def evaluate(
    context: typer.Context,
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="A folder in any of the formats.")],
    model: Annotated[str | None, flag("NAME|DIR", "Its source.")] = None,
    data: Annotated[list[str] | None, flag("SOURCE", "What to evaluate on. It should not be calibration data.")] = None,
    samples: Annotated[str | None, flag("N", f"Default: {_SAMPLES}.")] = None,
    seq_len: Annotated[str | None, flag("N", "Tokens in a sample, at most. Default: as for a run.")] = None,
    batch_size: Annotated[str | None, flag("N", "Samples in a micro-batch. Default: 4.")] = None,
    seed: Annotated[str | None, flag("N", "Decides which samples are drawn. Default: 0.")] = None,
    tp: Annotated[str | None, flag("N", "Tensor-parallel size.")] = None,
    pp: Annotated[str | None, flag("N", "Pipeline-parallel size.")] = None,
    dp: Annotated[str | None, flag("N", "Data-parallel size.")] = None,
    dtype: Annotated[str | None, flag("DTYPE", "Of the source, if the job changed it.")] = None,
    trust_remote_code: Annotated[bool, flag("", "Run the tokenizer's or model's code.", "--trust-remote-code")] = False,
    max_kl: MaxKl = None,
    max_perplexity_increase: MaxIncrease = None,
    as_json: AsJson = False,
    assignments: Annotated[list[str] | None, flag("SECTION.KEY=VALUE", "Set a job key.", "--set")] = None,
    # How the launcher hands all of the above to its ranks.
    job_file: Annotated[Path | None, typer.Option("--job", hidden=True)] = None,
) -> None:
    """Measure KL, perplexity and top-1 agreement of a checkpoint against its source, on any layout."""
    with ending_on_errors("the evaluation was stopped."):
        check_is_checkpoint(checkpoint)
        overrides = overrides_from(context)
        if idle := [key for key in overrides if not key.startswith(_WITH_AN_EFFECT)]:
            raise Refusal(f"{idle[0]} has no effect on quantrun eval. Leave it out.")
        job = build_job(
            read_settings(job_file) if job_file else {"data": {"samples": _SAMPLES}, "output": "."}, overrides
        )
        if not job.data.source and not job.data.mix:
            raise Refusal("quantrun eval needs --data: text that the checkpoint was not calibrated on.")
        start(job, Evaluation(checkpoint.absolute(), as_json))
