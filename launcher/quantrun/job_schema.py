"""The JSON Schema of job files: that of `Job`, with the short forms that a file may use."""

from typing import Any

from quantrun.job import MAIN_KEYS, Job
from quantrun.versions import VERSIONS

Schema = dict[str, Any]
_NULL = {"type": "null"}


def job_schema() -> Schema:
    """It requires no section or key of one, since flags may give those."""
    schema = Job.model_json_schema()
    definitions = schema["$defs"]
    for definition in definitions.values():
        needed = definition.get("required", [])
        for key, own in definition["properties"].items():
            forms = [form for option in own.get("anyOf", [own]) if option != _NULL for form in _forms(option)]
            default = {} if own.get("default") in (None, []) else {"default": own["default"]}
            definition["properties"][key] = {"anyOf": forms if key in needed else [*forms, _NULL], **default}
    sections = {}
    for name, section in schema["properties"].items():
        definition = definitions[section["$ref"].rpartition("/")[2]]
        definition.pop("required", None)
        short = definition["properties"][MAIN_KEYS[name]]["anyOf"] if name in MAIN_KEYS else []
        scalars = [_text_only(form) for form in short if form.get("type") not in ("array", "null")]
        sections[name] = {"anyOf": [{"$ref": section["$ref"]}, *scalars, _NULL]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "quantrun job",
        "type": "object",
        "properties": {"$schema": {"type": "string"}, "version": {"const": VERSIONS["job file"]}, **sections},
        "additionalProperties": False,
        "$defs": definitions,
    }


def _forms(option: Schema) -> list[Schema]:
    """A value is read by the type of its key, so text may look like a number. A list may be written as `a,b`."""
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
