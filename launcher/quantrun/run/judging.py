"""`quantrun eval`, as each rank runs it."""

import json
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch

from quantrun.activity import Activity
from quantrun.data.choosing import choose_samples
from quantrun.data.samples import Samples
from quantrun.data.tokenizer import check_token_ids, load_preprocessor
from quantrun.engine.collectives import arranged, joined_world
from quantrun.engine.evaluation import Evaluator, Passes
from quantrun.engine.settings import rank_settings
from quantrun.engine.trial import tried_model
from quantrun.errors import AccuracyMissed, printable
from quantrun.job import Job
from quantrun.json_object import read_json_object
from quantrun.planning.evaluation import plan_evaluation
from quantrun.planning.layout import Layout
from quantrun.planning.proposal import propose
from quantrun.planning.workload import Workload
from quantrun.run.agreement import check_same_job
from quantrun.run.kernels import try_kernels
from quantrun.run.room import Room, survey
from quantrun.sources.source import MODEL_DTYPES, Source
from quantrun.sources.weights import WeightReader
from quantrun.units import counted
from quantrun.verification.reader import CheckpointReader


def judge_checkpoint(checkpoint: Path, as_json: bool, job: Job, device: torch.device, activity: Activity) -> None:
    """The samples are those of the job's `data` section. Nothing is written."""
    with rank_settings(device), joined_world(device, job.parallel, activity) as world:
        activity.begin("preparing the evaluation")
        activity.has_peers = world.size > 1
        check_same_job(job, world)
        room = survey(job, world)
        source, samples, layout = world.from_rank_zero(lambda: _prepare(checkpoint, job, room, world.size))
        dtype = _dtype_of(job, source, checkpoint)
        with arranged(world, layout) as mesh, ExitStack() as held:
            activity.calibrating = True
            try_kernels((), source.architecture.experts > 0, dtype, world, activity)
            spill_dir = Path(job.engine.spill_dir or tempfile.gettempdir())
            passes = Passes.of(job, mesh, activity, dtype, room.boundary_budget, spill_dir)
            evaluator = Evaluator(passes, WeightReader(source), samples, held)
            accuracy = evaluator.accuracy(CheckpointReader(checkpoint, source), has_own_head=True)
            activity.calibrating = False
        activity.has_peers = False
    if world.rank != 0:
        return
    misses, counts = accuracy.misses(job.evaluation), {"samples": len(samples.sequences), "tokens": samples.tokens}
    figures = {**asdict(accuracy), "misses": misses, **counts, "digest": samples.digest}
    words = f"On {counted(counts['samples'], 'sample')} ({samples.tokens} tokens): {accuracy.describe()}."
    print(json.dumps(figures, indent=2) if as_json else words, flush=True)
    if misses or not accuracy.is_finite:
        raise AccuracyMissed(f"{checkpoint} misses {' and '.join(misses) or 'any limit'}: {accuracy.describe()}.")


def _dtype_of(job: Job, source: Source, checkpoint: Path) -> str:
    """The dtype to evaluate in: the checkpoint's, unless the job names one or the model's layers output float32."""
    if job.engine.compute_dtype != "auto":
        return job.engine.compute_dtype
    if source.architecture.family.is_evaluated_whole:
        return "float32"
    config = read_json_object(checkpoint / "config.json") if (checkpoint / "config.json").exists() else {}
    declared = config.get("dtype") or config.get("torch_dtype")
    return str(declared) if declared in MODEL_DTYPES else source.dtype


def _prepare(checkpoint: Path, job: Job, room: Room, ranks: int) -> tuple[Source, Samples, Layout]:
    source, seq_len = plan_evaluation(job)
    source = tried_model(source, [], _dtype_of(job, source, checkpoint), "in windows")
    CheckpointReader(checkpoint, source)
    samples = choose_samples(job.data, seq_len, load_preprocessor(source, job.model.trust_remote_code))
    check_token_ids(samples, source)
    for warning in samples.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    on_gpu, batch_size = room.machine.gpus > 0, job.data.batch_size
    dtypes, count = (_dtype_of(job, source, checkpoint), source.dtype), len(samples.sequences)
    workload = Workload(source.architecture, (), 0, seq_len, batch_size, *dtypes, False, on_gpu, count, 2)
    return source, samples, propose(job, workload, room.machine, ranks, room.device_bytes).layout
