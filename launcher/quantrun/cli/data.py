"""`quantrun data`: the samples that a job would calibrate on."""

import json
import sys
from typing import Any

import typer

from quantrun.cli.flags import AsJson, job_from, with_job_flags
from quantrun.cli.starting import JobFile
from quantrun.launching.ending import ending_on_errors
from quantrun.planning.data import check_data, resolve_seq_len
from quantrun.sources.model_files import fetch_side_files, locate_model


@with_job_flags
def data(context: typer.Context, job_file: JobFile = None, as_json: AsJson = False, **flags: Any) -> None:
    """Show the calibration samples as the model will see them. Reads no weights."""
    with ending_on_errors("reading the data was stopped."):
        job = job_from(job_file, context, needs_output=False)
        model = locate_model(job.model)
        seq_len = resolve_seq_len(job.data.seq_len, model)
        job = job.changed(data=check_data(job.data, seq_len, model.takes_images, asks_the_hub=True))
        fetch_side_files(job.model, model)
        from quantrun.data.encoding import Encoder
        from quantrun.data.held_out import job_samples
        from quantrun.data.preview import describe, preview
        from quantrun.data.tokenizer import check_token_ids, load_preprocessor

        preprocessor = load_preprocessor(model, job.model.trust_remote_code)
        samples = job_samples(job, seq_len, preprocessor, is_calibrated=True, vocabulary=0)
        check_token_ids(samples, model)
        shown = preview(samples, Encoder(preprocessor, seq_len))
        print(json.dumps(shown, indent=2) if as_json else describe(shown), flush=True)
        for warning in samples.warnings:
            print(f"warning: {warning}", file=sys.stderr)
