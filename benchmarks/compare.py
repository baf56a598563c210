"""quantrun and its peers side by side, on the same tokens, dtype, scheme, batch size and threads."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import quantrun
from benchmarks.fidelity import default_device, leading_tokens, load_float32, measure_fidelity
from benchmarks.modelopt_reader import load_modelopt
from benchmarks.peers import PEERS
from benchmarks.processes import run_peer, run_quantrun
from benchmarks.workload import Workload
from quantrun.process.host import usable_cores
from quantrun.store.files import write_json
from quantrun.units import describe_bytes

OURS = {f"quantrun-{algorithm}": algorithm for algorithm in ("fp8", "int4_gptq", "int4_awq")}
_MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_EVALUATED_SHAPE = (16, 512)


def compare(
    data: Annotated[Path, typer.Option(help="Calibration text.")],
    eval_data: Annotated[Path, typer.Option(help="Plain text that was not calibrated on.")],
    results: Annotated[Path, typer.Option(help="Keeps each contender's figures, so a long run can be split up.")],
    only: Annotated[str, typer.Option(help=f"Run these again: {', '.join([*OURS, *PEERS])}.")] = "",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    samples: int = 32,
    seq_len: int = 512,
    batch_size: int = 4,
    group_size: int = 64,
    dtype: Annotated[str, typer.Option(help="Default: bfloat16 on a GPU, float32 on CPU.")] = "",
    threads: int = usable_cores(),
) -> None:
    """Whole-process time, memory, KL and perplexity of every contender that has no figures yet."""
    workload = Workload(
        model=model,
        data=data.absolute(),
        samples=samples,
        seq_len=seq_len,
        batch_size=batch_size,
        group_size=group_size,
        dtype=dtype or ("bfloat16" if torch.cuda.is_available() else "float32"),
        threads=threads,
    )
    setting = {**workload.model_dump(mode="json"), "eval_data": str(eval_data.absolute())}
    table = results / "results.json"
    saved = json.loads(table.read_text()) if table.exists() else {"setting": setting, "rows": {}}
    if saved["setting"] != setting:
        raise SystemExit(f"{table} holds figures of another workload. Choose another --results folder.")
    names = only.split(",") if only else [name for name in (*OURS, *PEERS) if name not in saved["rows"]]
    if unknown := set(names) - {*OURS, *PEERS}:
        raise SystemExit(f"There is no contender {', '.join(unknown)}.")
    for name in names:
        saved["rows"][name] = _measure(name, workload, results / name, eval_data)
        write_json(table, saved)
    print(
        "| Contender | Whole process | Calibrate and solve | Peak memory | KL | Perplexity |\n|---|---|---|---|---|---|"
    )
    for name in filter(saved["rows"].get, (*OURS, *PEERS)):
        print(_line(name, saved["rows"][name]))


def compare_experts(
    data: Annotated[Path, typer.Option(help="Calibration text.")],
    eval_data: Annotated[Path, typer.Option(help="Plain text that was not calibrated on.")],
    results: Annotated[Path, typer.Option(help="Keeps each contender's figures, so a long run can be split up.")],
    only: str = "quantrun-int4_gptq,llmcompressor-gptq",
    samples: int = 8,
) -> None:
    """`compare` on a trained mixture of experts."""
    compare(data, eval_data, results, only, _MIXTURE, samples, group_size=128)


def _measure(name: str, workload: Workload, folder: Path, eval_data: Path) -> dict[str, Any]:
    if name in OURS:
        grouping = [f"--group-size={workload.group_size}"] if "int4" in name else []
        engine = ["--engine=quantrun"] if workload.model == _MIXTURE else []
        cost = run_quantrun(workload, folder, f"--algorithm={OURS[name]}", "--dp=1", *grouping, *engine)
    else:
        cost = run_peer(workload, folder, name)
    checkpoint = folder / "hf"
    if not checkpoint.exists():
        return asdict(cost)
    if name.startswith("modelopt"):
        quantized = load_modelopt(checkpoint, workload.model)
    elif workload.model == _MIXTURE:  # transformers misreads this type's packed experts.
        quantized = quantrun.load(checkpoint, device=default_device(), dtype="float32")
    else:
        quantized = load_float32(checkpoint)
    tokens = leading_tokens(workload.model, eval_data, *_EVALUATED_SHAPE)
    return {**asdict(cost), **asdict(measure_fidelity(load_float32(workload.model), quantized, tokens))}


def _line(name: str, row: dict[str, Any]) -> str:
    gpu = f", {describe_bytes(row['peak_gpu_bytes'])} on the GPU" if row["peak_gpu_bytes"] else ""
    accuracy = f"{row['kl']:.3f} | {row['perplexity']:.2f}" if "kl" in row else "|"
    cost = f"{row['process_seconds']:.0f} s | {row['seconds']:.1f} s | {describe_bytes(row['peak_bytes'])}{gpu}"
    return f"| {name} | {cost} | {accuracy} |"
