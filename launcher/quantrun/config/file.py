"""Job files: reading one with command-line settings on top, writing one, and their JSON Schema."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from quantrun.config.job import MAIN_KEYS, Job, MixPart, Override, expand_sections, job_keys
from quantrun.config.values import VERSIONS, Section, without_header
from quantrun.errors import Refusal, first_line, redacted, suggest

MAX_JOB_FILE_BYTES = 256 * 1024
_NULL = re.compile(r"^(~|null|Null|NULL|)$")
# The keys that hold lists of sections, each with its entries' type and the key that an entry must have.
_LISTS: dict[str, tuple[type[Section], str]] = {
    "quantization.overrides": (Override, "match"),
    "data.mix": (MixPart, "source"),
}
_NULL_SCHEMA = {"type": "null"}

Schema = dict[str, Any]


def _unique_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError("a key is not text")
        if key in mapping:
            raise ValueError(f"the key '{key}' is given twice")
        mapping[key] = value
    return mapping


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the job's types to read: YAML would make `no` false and `1e5` a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _unique_keys(self.construct_pairs(node, deep))


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", _NULL, None)
_TextLoader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)


def read_settings(path: Path, kind: str = "job file") -> dict[str, Any]:
    """Read a YAML or JSON file of settings, check its version, and return it without `version` and `$schema`.

    `kind` is its key in `VERSIONS`, and what messages call it.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JOB_FILE_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read the {kind} {path}: {error.strerror}.") from None
    if len(content) > MAX_JOB_FILE_BYTES:
        raise Refusal(f"{path} is over {MAX_JOB_FILE_BYTES // 1024} KiB, too large for a {kind}.")
    try:
        if path.suffix.lower() == ".json":
            settings = json.loads(content, object_pairs_hook=_unique_keys)
        else:
            settings = yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.reader.ReaderError, UnicodeDecodeError):
        raise Refusal(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except RecursionError:
        raise Refusal(f"{path} is nested too deeply for a {kind}.") from None
    except ValueError as error:
        raise Refusal(f"{path} is not a valid {kind}: {first_line(error)}.") from None
    if settings is not None and not isinstance(settings, dict):
        example = "sections such as 'model:' and 'output:'" if kind == "job file" else "lines of the form 'key: value'"
        raise Refusal(f"{path} must hold {example}.")
    return without_header(settings or {}, kind, path)


def parse_assignments(assignments: Iterable[str]) -> dict[str, str | None]:
    """`section.key=value` texts as a mapping. The value `null` restores the default."""
    parsed = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise Refusal(f"--set takes section.key=value, as in --set engine.window=4; got '{assignment}'.")
        parsed[key.strip()] = None if _NULL.match(value) else value
    return parsed


def build_job(settings: dict[str, Any], overrides: Mapping[str, Any]) -> Job:
    """The job that `settings` describe, with `overrides` (keyed `section.key`) on top."""
    merged = expand_sections(settings)
    for dotted, value in overrides.items():
        if dotted not in job_keys():
            raise Refusal(_unknown_key(dotted))
        name, key = dotted.split(".")
        if isinstance(merged.setdefault(name, {}), dict):
            merged[name][key] = value
    try:
        return Job.model_validate(merged)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        cause = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise Refusal(_describe(cause)) from None


def job_to_yaml(job: Job) -> str:
    settings = {"version": VERSIONS["job file"], **job.model_dump(mode="json")}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _unknown_key(dotted: str) -> str:
    """The message for an unknown `section.key`, with the key that was probably meant."""
    name, _, key = dotted.rpartition(".")
    known = job_keys()
    misplaced = [full for full in known if full.endswith("." + key.lower().replace("-", "_"))]
    siblings = [full.split(".")[1] for full in known if full.startswith(name + ".")]
    if len(misplaced) == 1:
        hint = f"Did you mean '{misplaced[0]}'?"
    else:
        hint = suggest(key, siblings) if siblings else suggest(dotted, known if name else Job.model_fields)
    return f"unknown job key {dotted!r}. {hint}"


def _describe(problem: ErrorDetails) -> str:
    """Word one of pydantic's validation errors for the user, in terms of the job's keys."""
    dotted = ".".join(part for part in problem["loc"] if isinstance(part, str))
    for name, (entry, needed) in _LISTS.items():
        if dotted.startswith(name) and problem["type"] == "extra_forbidden":
            return f"unknown job key {dotted!r}. {suggest(str(problem['loc'][-1]), entry.model_fields)}"
        if dotted.startswith(name) and problem["type"] in ("missing", "model_type", "tuple_type"):
            return f"{name} is a list in the job file, and each entry needs a '{needed}' key."
    if problem["type"] == "extra_forbidden":
        return _unknown_key(dotted)
    if problem["type"] == "missing":
        name = str(problem["loc"][0])
        return f"the job names no {name}. Pass --{name}, or set {name}.{MAIN_KEYS[name]} in the job file."
    if problem["type"] == "model_type":
        keys = ", ".join(key for key in job_keys() if key.startswith(dotted + "."))
        return f"'{dotted}' is a section, with the keys {keys}."
    return describe_bad_value(dotted, problem)


def describe_bad_value(dotted: str, problem: ErrorDetails) -> str:
    """The message for a value that the key `dotted` does not take, with any secret in the value redacted."""
    given = problem["input"]
    shown = (
        f" {redacted(given) if isinstance(given, str) else given!r:.80}" if isinstance(given, str | int | float) else ""
    )
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"bad value{shown} for {dotted}: {reason}" + ("" if reason.endswith((".", "?")) else ".")


def job_schema() -> Schema:
    """The JSON Schema of a job file. It requires no section and no section's key, since flags may give those."""
    schema = Job.model_json_schema()
    definitions = schema["$defs"]
    for definition in definitions.values():
        needed = definition.get("required", [])
        for key, declared in definition["properties"].items():
            forms = [
                form
                for option in declared.get("anyOf", [declared])
                if option != _NULL_SCHEMA
                for form in _forms(option)
            ]
            default = {} if declared.get("default") in (None, []) else {"default": declared["default"]}
            definition["properties"][key] = {"anyOf": forms if key in needed else [*forms, _NULL_SCHEMA], **default}
    sections = {}
    for name, section in schema["properties"].items():
        definition = definitions[section["$ref"].rpartition("/")[2]]
        definition.pop("required", None)
        short = definition["properties"][MAIN_KEYS[name]]["anyOf"] if name in MAIN_KEYS else []
        scalars = [_text_only(form) for form in short if form.get("type") not in ("array", "null")]
        sections[name] = {"anyOf": [{"$ref": section["$ref"]}, *scalars, _NULL_SCHEMA]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "quantrun job",
        "type": "object",
        "properties": {"$schema": {"type": "string"}, "version": {"const": VERSIONS["job file"]}, **sections},
        "additionalProperties": False,
        "$defs": definitions,
    }


def _forms(option: Schema) -> list[Schema]:
    """The schemas of all the ways in which a job file may write a value of this type.

    A value is read by the type of its key, so text may look like a number. A list may be written as `a,b`.
    """
    option = {keyword: value for keyword, value in option.items() if keyword not in ("default", "title")}
    if option.get("type") == "string" and "enum" not in option and "pattern" not in option:
        return [{**option, "type": ["string", "number"]}]
    if option.get("type") != "array" or option["items"].get("$ref", "").endswith("/Override"):
        return [option]
    items = option["items"]
    if "enum" in items:
        name = f"({'|'.join(items['enum'])})"
        return [option, items, {"type": "string", "pattern": f"^{name}( *, *{name})+$"}]
    return [{**option, "items": {"anyOf": [items, {"type": "string"}]}}, {"type": "string"}]


def _text_only(form: Schema) -> Schema:
    return {**form, "type": "string"} if isinstance(form.get("type"), list) else form
