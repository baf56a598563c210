"""Writing what a caller holds in memory into the output folder, so that the job is like any other."""

import copy
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from quantrun.api.feeding import data_section, record_calls
from quantrun.data.held_out import evaluates_on_data
from quantrun.errors import QuantrunError, Refusal, RunFailure, first_line
from quantrun.inventory import content_digest
from quantrun.job import Job
from quantrun.output import OutputFolder
from quantrun.planning.plan import make_plan
from quantrun.run.preparation import tried_with_samples
from quantrun.sources.side_files import has_vocabulary

_STORED = re.compile(r"(source|tokenizer|data)-[0-9a-f]+|samples-[0-9a-f]+\.jsonl|pixels|\.data\.partial")


class Given(NamedTuple):
    """Each may be None."""

    model: Any
    tokenizer: Any
    data: Any
    collator: Any
    calibration_fn: Any


def stored(job: Job, given: Given) -> Job:
    """A failure leaves nothing of it behind."""
    _check(given)
    output = OutputFolder.of(job)
    output.check(job.output.overwrite)
    before = set(output.root.iterdir()) if output.root.exists() else None
    with output.locked():
        try:
            return _stored(job, given, output.root)
        except Exception as error:
            # The caller's own code has run, and may have written here too.
            for made in set(output.root.iterdir()) - (before or set()):
                if _STORED.fullmatch(made.name) or made == output.work:
                    shutil.rmtree(made) if made.is_dir() else made.unlink()
            if before is None and not any(output.root.iterdir()):
                output.root.rmdir()
            if isinstance(error, QuantrunError):
                raise
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise RunFailure(f"taking the model and the data failed with {cause}") from error


def _check(given: Given) -> None:
    if given.model is not None and not isinstance(given.model, transformers.PreTrainedModel):
        raise Refusal(
            f"the model is a {type(given.model).__name__}, not one of transformers. Unwrap it, and merge any adapter."
        )
    if given.calibration_fn and (given.model is None or given.data is not None):
        raise Refusal("calibration_fn takes a model in memory, and stands in place of data.")
    if given.collator and given.data is None:
        raise Refusal("a collator has no effect without a dataset in memory. Leave it out.")


def _stored(job: Job, given: Given, root: Path) -> Job:
    if given.model is not None:
        tokenizer = given.tokenizer or (None if job.model.tokenizer else _own_tokenizer(given.model, job))
        job = job.changed(model={"source": _saved(root, "source", _twin(given.model), tokenizer)})
    elif given.tokenizer is not None:
        job = job.changed(model={"tokenizer": _saved(root, "tokenizer", given.tokenizer)})
    brings_data = given.data is not None or given.calibration_fn
    plan = make_plan(job.changed(data={"source": None}) if brings_data else job, "estimate", will_download=True)
    if not brings_data or not (plan.needs_data or evaluates_on_data(job.changed(data={"source": str(root)}), False)):
        return job
    if given.calibration_fn:
        job = job.changed(data=record_calls(given.calibration_fn, _twin(given.model), job, plan, root))
    else:
        job = job.changed(data=data_section(given.data, given.collator, job, plan, root))
    # The job's own refusals would come too late to take the files back.
    tried_with_samples(make_plan(job, "prefetch"))
    return job


def _twin(model: Any) -> Any:
    """It shares the weights. Saving a model changes its configs."""
    twin = copy.copy(model)
    for name in ("config", "generation_config"):
        vars(twin).update({name: copy.deepcopy(vars(model)[name])} if name in vars(model) else {})
    return twin


def _own_tokenizer(model: Any, job: Job) -> Any:
    """That of the folder or hub name from which the model was loaded, if it has one."""
    kind: Any = transformers.AutoProcessor if hasattr(model.config, "vision_config") else transformers.AutoTokenizer
    name = model.name_or_path
    if name and (not Path(name).is_dir() or has_vocabulary(Path(name))):
        try:
            return kind.from_pretrained(name, trust_remote_code=job.model.trust_remote_code)
        except Exception as error:  # Each backend has its own.
            raise Refusal(
                f"the model's tokenizer cannot be loaded from {name}: {first_line(error).rstrip('.')}. The checkpoint "
                "needs one, so pass it as tokenizer."
            ) from error
    return None


def _saved(root: Path, name: str, *parts: Any) -> str:
    """Named after its content, so that a stopped job finds the files that it began with."""
    with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=root) as scratch:
        folder = Path(scratch, name)
        for part in parts:
            if part is not None:
                part.save_pretrained(folder)
        if not (place := root / f"{name}-{content_digest(folder)}").exists():
            folder.rename(place)
    return str(place)
