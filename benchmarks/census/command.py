"""`scripts/benchmark census`: quantize a small random model of each type at PP 2, and judge the result."""

import json
import logging
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer

from benchmarks.census.oracle import judge, judge_packed
from benchmarks.census.small_models import model_types, small_model
from quantrun.config.file import build_job
from quantrun.config.job import Job
from quantrun.errors import Refusal, first_line
from quantrun.pipeline import run_rank
from quantrun.process.activity import Activity

LEAST_PASSING = 0.85
# Of unequal lengths, so that batches have padding, and longer than the small models' sliding windows.
_LENGTHS = (40, 33, 27, 22, 18)
_STAGES, _SECONDS = 2, 300
# A server that has imported the libraries forks each process, which spares seconds for each type.
_PROCESSES = multiprocessing.get_context("forkserver")


_START, _END = "<!-- census -->\n", "<!-- end of census -->"


# Words of a refusal, and its cause in short.
_CAUSES = {
    "encoder-decoder": "an encoder-decoder, which takes only algorithms that need no data",
    "forward pass failed": "its forward pass does not run on text alone",
    "known layout": "most of its weights are in neither linears nor experts of a known layout",
    "experts interface": "its experts are outside transformers' interface",
    "cannot be quantized": "most of its weights would be left alone",
    "weight files": "its files are not laid out as its config suggests",
    "no layer for": "its files are not laid out as its config suggests",
    "changes its weights": "it changes its weights as it runs",
    "encoder that it lacks": "it attends to an encoder that it lacks",
    "once each": "it does not run each of its layers once",
    "a layer at a time": "its layers do not run a window at a time",
}


class Outcome(NamedTuple):
    # "pass", "refused", "wrong", "failed" or "not built".
    result: str
    # For a pass, what loads the checkpoint. Otherwise the cause.
    detail: str
    quantized: float = 0


def census(
    types: Annotated[list[str] | None, typer.Argument(help="Model types. Default: all.")] = None,
    table: Annotated[Path | None, typer.Option(help="A Markdown page, whose table of types is rewritten.")] = None,
    at_once: int = 2,
) -> None:
    """Which of transformers' causal and image-text types quantrun takes. Fails if it gets one wrong."""
    outcomes = {}
    with ThreadPoolExecutor(at_once) as pool:
        for model_type, outcome in zip(types := types or [*model_types()], pool.map(examine, types), strict=True):
            print(f"{model_type:<28} {outcome.result:<9} {outcome.detail}", flush=True)
            outcomes[model_type] = outcome
    counts = Counter(outcome.result for outcome in outcomes.values())
    built = len(outcomes) - counts["not built"]
    print(f"{counts['pass']} of {built} pass. {dict(counts)}")
    if table:
        before, _, rest = table.read_text().partition(_START)
        table.write_text(f"{before}{_START}{_markdown(outcomes)}{_END}{rest.partition(_END)[2]}")
    if counts["wrong"] or counts["failed"] or counts["pass"] < LEAST_PASSING * built:
        raise typer.Exit(1)


def _markdown(outcomes: dict[str, Outcome]) -> str:
    rows: dict[str, list[str]] = {}
    for model_type, (result, detail, _) in sorted(outcomes.items(), key=lambda item: item[1].result != "pass"):
        cause = next((short for words, short in _CAUSES.items() if words in detail), detail)
        label = {"pass": f"Passes, and {detail} loads it", "not built": "No small model could be built"}
        rows.setdefault(label.get(result, f"{result.capitalize()}: {cause}"), []).append(f"`{model_type}`")
    lines = [f"| {label} | {len(names)} | {', '.join(names)} |\n" for label, names in rows.items()]
    return "".join([f"| With transformers {transformers.__version__} | Count | Model types |\n|---|---|---|\n", *lines])


def examine(model_type: str) -> Outcome:
    """Build, quantize and judge a model of one type, each in processes of their own."""
    _PROCESSES.set_forkserver_preload([__name__, "compressed_tensors", "transformers.generation.utils"])
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as free:
        folder, port = Path(name), free.getsockname()[1]
        free.close()
        for step in ([(_build, model_type)], [(_rank, rank, port) for rank in range(_STAGES)], [(_judge, model_type)]):
            processes = [_PROCESSES.Process(target=_recording, args=(folder, *call)) for call in step]
            for process in processes:
                process.start()
            waiting = {process.sentinel for process in processes}
            while waiting and not (folder / "outcome").exists() and (ended := wait(list(waiting), _SECONDS)):
                waiting -= {*ended}
            for process in processes:
                process.kill()
                process.join()
            if (folder / "outcome").exists():
                return Outcome(*json.loads((folder / "outcome").read_text().splitlines()[0]))
    return Outcome("failed", "it ended without a result")


def _recording(folder: Path, step: Any, *arguments: Any) -> None:
    """Take a step, and write the outcome if it is known after it."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    try:
        outcome = step(folder, *arguments)
    except Exception as error:  # A model's code can raise anything.
        is_refusal = isinstance(error, Refusal) and step is _rank
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = (
            str(error)
            if is_refusal
            else f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}: {first_line(error):.200}"
        )
        outcome = Outcome("not built" if step is _build else "refused" if is_refusal else "failed", cause)
    if outcome:
        with (folder / "outcome").open("a") as file:
            file.write(json.dumps(outcome._replace(detail=outcome.detail.replace(str(folder), ""))) + "\n")


def _samples(seed: int = 0) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(5, 380), k=length) for length in _LENGTHS]


def _build(folder: Path, model_type: str) -> None:
    small_model(model_type).save_pretrained(folder / "source")
    for seed, name in enumerate(("data.jsonl", "held-out.jsonl")):
        (folder / name).write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in _samples(seed)))


def _job(folder: Path) -> Job:
    data = str(folder / "data.jsonl")
    settings = {
        "model": str(folder / "source"),
        # transformers reads packed weights by other code than FP8.
        "quantization": "fp8,int8_weight",
        "data": {"source": data, "samples": len(_LENGTHS), "seq_len": max(_LENGTHS), "batch_size": 2},
        "evaluation": {"source": str(folder / "held-out.jsonl"), "samples": 2, "accept": True},
        "parallel": {"pp": _STAGES},
        "engine": {"device": "cpu", "window": _STAGES},
        "output": {"dir": str(folder / "out"), "engine": "quantrun"},
    }
    return build_job(settings, {})


def _rank(folder: Path, rank: int, port: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": _STAGES, "LOCAL_WORLD_SIZE": _STAGES}
    os.environ |= {
        name: str(value) for name, value in (place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}).items()
    }
    run_rank(_job(folder), torch.device("cpu"), Activity())


def _judge(folder: Path, model_type: str) -> Outcome:
    kind = getattr(transformers, model_types()[model_type])
    fault, quantized = judge(kind, folder / "source", folder / "out" / "fp8" / "hf", _samples())
    fault = fault or judge_packed(kind, folder / "source", folder / "out" / "int8_weight" / "hf", _samples())
    checkpoint, _ = json.loads((folder / "out" / "report.json").read_text())["checkpoints"]
    loader = "transformers" if "transformers" in checkpoint["engines"] else "`quantrun.load`"
    return Outcome("wrong" if fault else "pass", fault or loader, quantized)
