"""Running `ptq` within a caller's program, whose process it neither ends nor takes the signals of."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantrun.activity import Activity
from quantrun.atomic import write_text
from quantrun.data.samples import Samples
from quantrun.environment import StartedRanks, started_ranks
from quantrun.errors import QuantrunError, Refusal, RunFailure, Stopped
from quantrun.job import Job
from quantrun.launching.worker import device_of, explaining_failures
from quantrun.nemo.configs import Request
from quantrun.nemo.translation import in_nemos_words, job_of
from quantrun.output import OutputFolder
from quantrun.planning.layout import Layout, layout_for_ranks
from quantrun.planning.plan import make_plan
from quantrun.run_folder import VARIABLE, RunFolder

ForwardLoop = Callable[[Any], Any]
_ALONE = StartedRanks(rank=0, size=1, local_rank=0, local_size=1)


def run_request(request: Request, forward_loop: ForwardLoop | None) -> None:
    with in_nemos_words():
        job = job_of(request, {"data.source": None, "data.seq_len": None} if forward_loop else {})
        if place := started_ranks():
            _run_as_a_rank(job, place, forward_loop)
            return
        if forward_loop and _is_calibrated(job):
            job = _with_recorded_samples(job, _ALONE, Layout(1, 1, 1), forward_loop)
        make_plan(job, "queue", will_download=True)
        _run_in_a_child(job)


def _is_calibrated(job: Job) -> bool:
    """With the refusals that need no data, so that they come before the loop is run."""
    plan = make_plan(job, "estimate", will_download=True)
    plan.output.check(job.output.overwrite)
    return plan.needs_data


def _run_as_a_rank(job: Job, place: StartedRanks, forward_loop: ForwardLoop | None) -> None:
    from quantrun.engine.collectives import join_for_good, joined_world
    from quantrun.engine.megatron import callers_groups_set_aside
    from quantrun.run.steps import run_rank

    layout, device, activity = layout_for_ranks(job.parallel, place.size), device_of(job, place), Activity()
    join_for_good(device, job.parallel.timeout_minutes)
    with joined_world(device, job.parallel.timeout_minutes) as world:
        if forward_loop and world.from_rank_zero(lambda: _is_calibrated(job)):
            job = _with_recorded_samples(job, place, layout, forward_loop)
        failure = None
        try:
            with callers_groups_set_aside(), explaining_failures(job, place, activity):
                run_rank(job, device, activity)
        except RunFailure as error:
            if activity.has_peers:  # They are in other collectives, and end with this process.
                raise
            failure = error
        # Rank 0 exports alone, and no rank may return before the checkpoint is there.
        of_rank_zero = world.from_rank_zero(lambda: failure)
    if failure := failure or of_rank_zero:
        raise failure


def _with_recorded_samples(job: Job, place: StartedRanks, layout: Layout, forward_loop: ForwardLoop) -> Job:
    """They become an ordinary data file in the output folder, so the job resumes and repeats like any other."""
    from quantrun.engine.collectives import joined_world
    from quantrun.engine.recording import record_samples
    from quantrun.sources.source import find_model

    with joined_world(device_of(job, place), job.parallel.timeout_minutes) as world:
        model = world.from_rank_zero(lambda: find_model(job.model))
        output, trust = OutputFolder.of(job), job.model.trust_remote_code
        world.from_rank_zero(lambda: _claim(output))
        samples, batch_size = record_samples(forward_loop, model, trust, world, layout, output.root / "pixels")
        file = world.from_rank_zero(lambda: _stored(samples, output))
    longest = max(2, *map(len, samples.sequences))
    data = {"source": str(file), "samples": len(samples.sequences), "seq_len": longest, "batch_size": batch_size}
    return job.changed(data=data)


def _claim(output: OutputFolder) -> None:
    """Files in a folder that was never locked would count as someone else's work."""
    with output.locked():
        pass


def _stored(samples: Samples, output: OutputFolder) -> Path:
    records: list[dict[str, Any]] = [{"input_ids": ids} for ids in samples.sequences]
    for number, pictures in samples.pictures.items():
        records[number] |= {"pixel_file": pictures.pixel_file, "image_grid_thw": pictures.grids}
    file = output.root / f"samples-{samples.digest[:12]}.jsonl"
    if not file.exists():
        write_text(file, "".join(json.dumps(record) + "\n" for record in records))
    return file


def _run_in_a_child(job: Job) -> None:
    with tempfile.TemporaryDirectory(prefix="quantrun-") as scratch:
        folder, job_file = RunFolder(Path(scratch)), Path(scratch, "job.json")
        job_file.write_text(job.model_dump_json(), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "quantrun", "run", str(job_file)]
        with subprocess.Popen(command, env={**os.environ, VARIABLE: scratch}) as child:
            try:
                code = child.wait()
            except KeyboardInterrupt:
                folder.request_stop()
                child.wait()
                raise
        if code:
            ending = folder.current().ending()
            kinds: dict[int, type[QuantrunError]] = {kind.exit_code: kind for kind in (Refusal, Stopped)}
            raise kinds.get(code, RunFailure)(ending.message if ending else f"the job ended with the code {code}.")
