"""Saying how a job differs from the unfinished one in its output folder."""

from contextlib import suppress

from quantrun.errors import Refusal
from quantrun.job import Job
from quantrun.job_file import build_job, read_settings
from quantrun.output import OutputFolder

# For each part of a journal's identity: the job keys that decide it, and what else can.
_DECIDED_BY = {
    "model": (("model.source", "model.revision", "model.subfolder"), "its config or a weight file has changed"),
    "dtype": (("model.dtype",), ""),
    "samples": (("data.", "evaluation."), "the data file or the tokenizer has changed"),
    "data": ((), "a file of it has changed"),
    "recipes": (("quantization.", "tune.", "output.formats"), "a default has changed"),
    "propagate": (("quantization.propagate",), ""),
}


def describe_changes(differences: list[str], job: Job, output: OutputFolder) -> str:
    changes = {}
    with suppress(Refusal):
        earlier = build_job(read_settings(output.job_file), {}).model_dump(mode="json")
        changes = {
            f"{name}.{key}": f"{name}.{key} was {earlier[name][key]!s:.200} and is now {value!s:.200}"
            for name, keys in job.model_dump(mode="json").items()
            for key, value in keys.items()
            if value != earlier[name][key] and key != "batch_size"
        }
    parts = []
    for difference in differences:
        keys, otherwise = _DECIDED_BY.get(difference, ((), ""))
        reasons = "; ".join(text for key, text in changes.items() if key.startswith(keys)) or otherwise
        parts.append(f"{difference} ({reasons})" if reasons else difference)
    return " and its ".join(parts)
