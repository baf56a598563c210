"""The flags that set job keys, which several commands share."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from quantrun.config.file import build_job, parse_assignments, read_settings
from quantrun.config.flags import FLAG_KEYS, WITHOUT_ALGORITHM
from quantrun.config.job import Job, expand_sections, job_keys
from quantrun.config.names import ENGINES, FORMAT_NAMES
from quantrun.models.source import MODEL_DTYPES
from quantrun.quant.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, SAME_ALGORITHM, SOURCE_PRECISION
from quantrun.quant.schemes import KV_CACHE_FORMATS


def flag(metavar: str, description: str, *names: str, choices: Collection[str] = ()) -> Any:
    """Declare a typer option. `choices` serve only the shell's completion, as the job checks the value."""

    def complete(incomplete: str) -> list[str]:
        earlier, comma, _ = incomplete.rpartition(",")
        return [earlier + comma + choice for choice in choices]

    completion = complete if choices else None
    return typer.Option(*names, metavar=metavar, help=description, show_default=False, autocompletion=completion)


Formats = Annotated[
    str | None, flag("A,B", f"Checkpoint formats: {', '.join(FORMAT_NAMES)}.", "--format", choices=FORMAT_NAMES)
]
Engine = Annotated[str | None, flag("A,B", f"What will load the result: {', '.join(ENGINES)}.", choices=ENGINES)]
Accept = Annotated[bool, flag("", "Publish a result that misses the limits on accuracy.", "--accept")]
InferenceTp = Annotated[str | None, flag("N", "The tensor-parallel size at which the result is served.")]
InferencePp = Annotated[str | None, flag("N", "The pipeline-parallel size at which the result is served.")]
MaxKl = Annotated[str | None, flag("X", "Fail above this KL from the source. A job's default is 0.5.")]
MaxIncrease = Annotated[str | None, flag("X[%]", "Fail if perplexity rises by more points, or percent.")]
Tasks = Annotated[str | None, flag("A,B", "Also score lm-evaluation-harness's tasks: names, YAML files or folders.")]
Limit = Annotated[str | None, flag("N", "Examples of each task, at most. Default: all.")]
Fewshot = Annotated[str | None, flag("N", "Solved examples before each question. Default: the task's.")]
ChatTemplate = Annotated[bool, flag("", "Put the tasks' questions through the chat template.", "--chat-template")]
MinRecovery = Annotated[str | None, flag("X[%]", "Fail if a task keeps less than this share of the source's score.")]
AsJson = Annotated[bool, flag("", "Print JSON.", "--json")]


def _job_flags(
    model: Annotated[str | None, flag("NAME|DIR", "A hub name, a model folder or a NeMo checkpoint.")] = None,
    dtype: Annotated[
        str | None, flag("DTYPE", "bfloat16, float16 or float32. Default: the model's.", choices=MODEL_DTYPES)
    ] = None,
    trust_remote_code: Annotated[bool, flag("", "Run the tokenizer's or model's code.", "--trust-remote-code")] = False,
    algorithm: Annotated[
        str | None, flag("A,B", f"From {', '.join(ALGORITHMS)}. Default: {DEFAULT_ALGORITHM}.", choices=ALGORITHMS)
    ] = None,
    recipe: Annotated[
        str | None, flag("FILE|NAME", "In place of an algorithm: a recipe of llmcompressor or ModelOpt, or its preset.")
    ] = None,
    group_size: Annotated[
        str | None, flag("N", "Weights per scale, or 'channel'. Default: 128, 64 or 32, as fits.")
    ] = None,
    kv_cache: Annotated[
        str | None,
        flag("FORMAT", f"Quantize the KV cache: {', '.join(KV_CACHE_FORMATS)}.", choices=KV_CACHE_FORMATS),
    ] = None,
    ignore: Annotated[list[str] | None, flag("PATTERN", "Linears to leave as they are: a glob or re:REGEX.")] = None,
    non_experts: Annotated[
        str | None,
        flag(
            "NAME",
            "An algorithm, or 'source', for all but the routed experts.",
            choices=(*ALGORITHMS, SOURCE_PRECISION),
        ),
    ] = None,
    head: Annotated[
        str | None,
        flag("NAME", "Quantize the output head too: an algorithm, or 'same'.", choices=(*ALGORITHMS, SAME_ALGORITHM)),
    ] = None,
    propagate: Annotated[
        bool, flag("", "Have each linear make up for the errors before it. Slower, and closer.", "--propagate")
    ] = False,
    data: Annotated[
        list[str] | None, flag("SOURCE", "A file, folder, glob or hub dataset. Several are mixed equally.")
    ] = None,
    samples: Annotated[str | None, flag("N", "Samples to calibrate on. Default: 512.")] = None,
    seq_len: Annotated[str | None, flag("N", "Tokens in a sample, at most. Default: 512, or 2048 with vision.")] = None,
    batch_size: Annotated[str | None, flag("N", "Samples in a micro-batch. Default: 4.")] = None,
    seed: Annotated[str | None, flag("N", "Decides which samples are drawn. Default: 0.")] = None,
    eval_data: Annotated[str | None, flag("SOURCE", "Evaluate on this. Default: more of the data.")] = None,
    no_eval: Annotated[bool, flag("", "Skip the evaluation.", "--no-eval")] = False,
    max_kl: MaxKl = None,
    max_perplexity_increase: MaxIncrease = None,
    tasks: Tasks = None,
    limit: Limit = None,
    fewshot: Fewshot = None,
    chat_template: ChatTemplate = False,
    min_recovery: MinRecovery = None,
    accept: Accept = False,
    tune: Annotated[bool, flag("", "Widen the most sensitive layers until those limits are met.", "--tune")] = False,
    target_bits: Annotated[str | None, flag("X", "Tune for accuracy, within so many bits per weight.")] = None,
    tp: Annotated[str | None, flag("N", "Tensor-parallel size. Default: 1, or the planner's choice.")] = None,
    pp: Annotated[str | None, flag("N", "Pipeline-parallel size. Default: as for --tp.")] = None,
    dp: Annotated[str | None, flag("N", "Data-parallel size. Default: all remaining GPUs.")] = None,
    ep: Annotated[str | None, flag("N", "DP ranks that divide the experts. Default: the planner's choice.")] = None,
    formats: Formats = None,
    engine: Engine = None,
    inference_tp: InferenceTp = None,
    inference_pp: InferencePp = None,
    output: Annotated[str | None, flag("DIR", "The folder for checkpoints, report and logs.")] = None,
    overwrite: Annotated[bool, flag("", "Replace the results in the output folder.", "--overwrite")] = False,
    assignments: Annotated[
        list[str] | None, flag("SECTION.KEY=VALUE", "Set any job key.", "--set", choices=job_keys())
    ] = None,
) -> None:
    """Declare the shared flags. It is never called: `with_job_flags` reads its signature."""


def with_flags_of(declaration: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that gives a command the parameters of `declaration`, in place of its `**flags`."""

    def decorated(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        *declared, _ = signature.parameters.values()
        command.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[*declared, *inspect.signature(declaration).parameters.values()]
        )
        command.__annotations__.update(declaration.__annotations__)
        return command

    return decorated


with_job_flags = with_flags_of(_job_flags)


def overrides_from(context: typer.Context) -> dict[str, Any]:
    """Return the job keys that the command's flags set, by dotted name. A flag wins over --set."""
    given = {name: value for name, value in context.params.items() if value not in (None, False, ())}
    flags = {key: given[name] for name, key in FLAG_KEYS.items() if name in given}
    if sources := given.get("data"):
        mix = [{"source": source} for source in sources] if len(sources) > 1 else []
        flags |= {"data.source": None if mix else sources[0], "data.mix": mix}
    flags |= {"evaluation.enabled": False} if given.get("no_eval") else {}
    return {**parse_assignments(given.get("assignments", ())), **flags}


def job_from(file: Path | None, context: typer.Context, needs_output: bool = True) -> Job:
    """Build the job from a file, if one is given, and from the command's flags, which override it."""
    settings, overrides = expand_sections(read_settings(file)) if file else {}, overrides_from(context)
    if context.params.get("algorithm") or context.params.get("recipe"):
        overrides = {**WITHOUT_ALGORITHM, **overrides}
    if not needs_output and isinstance(settings.setdefault("output", {}), dict):
        settings["output"].setdefault("dir", "out")
    return build_job(settings, overrides)
