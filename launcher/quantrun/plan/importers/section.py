"""From another library's recipe and a model to the quantization section that gives each linear the same scheme."""

import fnmatch
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from quantrun.config.file import MAX_JOB_FILE_BYTES, build_job
from quantrun.config.job import Job, QuantizationSection
from quantrun.errors import Refusal, first_line
from quantrun.models.source import ModelConfig
from quantrun.plan.importers.base import ForeignRecipe, ModuleClass, Settings
from quantrun.plan.recipes import matches
from quantrun.quant.algorithms import ALGORITHMS, SAME_ALGORITHM, Algorithm

# A job may set these beside a recipe. `ignore` adds to the recipe's, and `group_size` replaces its sizes.
_BESIDE_A_RECIPE = {"recipe", "ignore", "group_size", "kv_cache", "propagate", "negative_scales"}
_KEYS_OF_MODELOPT = {"quantize", "imports", "metadata", "auto_quantize"}


class _RecipeLoader(yaml.SafeLoader):
    """Refuses a repeated key, and reads the tuples in the recipe that llmcompressor saves with a checkpoint."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"the key {repeated[0]} is repeated, and only its last value would count")
        return super().construct_mapping(node, deep)

    def construct_tuple(self, node: Any) -> list[Any]:
        return self.construct_sequence(node)


_RecipeLoader.add_constructor("tag:yaml.org,2002:python/tuple", _RecipeLoader.construct_tuple)


def with_recipe(job: Job, recipe: Any, model: ModelConfig) -> tuple[Job, list[str]]:
    """Return the job with the quantization section that the recipe stands for, and notes that show it.

    `recipe` is one of the libraries' objects, the text of a recipe, a file, or the name of one of ModelOpt's.
    """
    given = job.quantization.model_dump(exclude_defaults=True)
    for key in sorted(given.keys() - _BESIDE_A_RECIPE):
        raise Refusal(f"quantization.{key} is for the recipe to say. Leave out one of the two.")
    with _parsing(recipe):
        foreign = _read(recipe)
        section = _section(foreign, model, job.quantization)
    if "kv_cache" in section and given.get("kv_cache", section["kv_cache"]) != section["kv_cache"]:
        raise Refusal(f"the recipe has a KV cache in {section['kv_cache']}. Leave out --kv-cache.")
    shown = yaml.safe_dump(section, sort_keys=False, default_flow_style=True, width=math.inf).strip()
    if "group_size" in shown:
        given.pop("group_size", None)
    ignore = [*section.get("ignore", ()), *job.quantization.ignore]
    settings = job.model_dump() | {"quantization": given | section | {"ignore": ignore, "recipe": None}}
    return build_job(settings, {}), [
        f"The recipe became this section of a job: quantization: {shown}",
        *dict.fromkeys(foreign.notes),
    ]


@contextmanager
def _parsing(recipe: Any) -> Iterator[None]:
    """Turn whatever a library raises for a recipe into a refusal, and drop its warnings about what is not installed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Refusal:
        raise
    except Exception as error:
        problems: list[Any] = getattr(error, "errors", list)()
        cause = f"{'.'.join(map(str, problems[0]['loc']))}: {problems[0]['msg']}" if problems else first_line(error)
        name = f" {recipe}" if isinstance(recipe, str) and "\n" not in recipe else ""
        raise Refusal(f"the recipe{name} cannot be read: {cause.strip(': .'):.400}.") from error


def _read(recipe: Any) -> ForeignRecipe:
    content = _content(recipe) if isinstance(recipe, str) else recipe
    is_loaded_by_modelopt = content is None or (isinstance(content, dict) and content.keys() & _KEYS_OF_MODELOPT)
    is_config = isinstance(content, dict) and "quant_cfg" in content
    if is_loaded_by_modelopt or is_config or type(content).__module__.startswith("modelopt."):
        if not find_spec("modelopt") and content is None:
            raise Refusal(f"there is no file {recipe}. ModelOpt's presets take quantrun's modelopt extra.")
        _require("modelopt")
        from quantrun.plan.importers.modelopt import load_modelopt, read_modelopt

        return read_modelopt(load_modelopt(str(Path(recipe).expanduser())) if is_loaded_by_modelopt else content)
    _require("llmcompressor")
    from quantrun.plan.importers.llmcompressor import read_llmcompressor

    return read_llmcompressor(content)


def _require(library: str) -> None:
    if not find_spec(library):
        raise Refusal(f"this recipe is read by {library}. Install quantrun with its {library} extra.")


def _content(recipe: str) -> dict[str, Any] | None:
    """Return the mapping in a recipe's text or file, or None for a name that is no file."""
    if "\n" in recipe:
        text: str | bytes = recipe
    elif (path := Path(recipe).expanduser()).is_file():
        if path.stat().st_size > MAX_JOB_FILE_BYTES:
            raise Refusal(f"{path} is over {MAX_JOB_FILE_BYTES // 1024} KiB, too large for a recipe.")
        text = path.read_bytes()
    else:
        return None
    try:
        content = json.loads(text) if recipe.lower().endswith(".json") else yaml.load(text, _RecipeLoader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}") from None
    if not isinstance(content, dict):
        raise ValueError("it holds no keys")
    return content


def _section(recipe: ForeignRecipe, model: ModelConfig, given: QuantizationSection) -> dict[str, Any]:
    # It imports torch, which planning does without unless there is a recipe.
    from quantrun.plan.importers.modules import Modules

    architecture, modules = model.architecture, Modules(model)

    def settings_of(stored: str, names: list[str], module_class: ModuleClass = "Linear") -> Settings | None:
        ours = stored, *architecture.aliases(stored)
        is_ignored = any(matches(pattern, each) for pattern in given.ignore for each in ours)
        if is_ignored or not (found := recipe.settings_of(names, module_class)):
            return None
        return _named(found | ({"group_size": given.group_size} if given.group_size and "group_size" in found else {}))

    classes = {name: module_class for name in _beyond_reach(model) if (module_class := modules.class_of(name))}
    if beyond := [name for name in classes if settings_of(name, modules.names(name), classes[name])]:
        towers = {name: tower for name in beyond for tower in architecture.towers if name.startswith(f"{tower}.")}
        flags = dict.fromkeys(f"--ignore '{towers.get(name) or _globs(name)[0]}'" for name in beyond)
        raise Refusal(
            f"the recipe's targets take in {beyond[0]}, which quantrun does not quantize. "
            f"Pass {' '.join(flags)} to leave all such modules as they are."
        )
    by_linear = {
        name: settings_of(name, names)
        for group in architecture.group_ids()
        for name, names in modules.names_in_group(group).items()
    }
    as_text = {name: json.dumps(settings) for name, settings in by_linear.items()}
    # The most usual settings are the job's, and the others its overrides.
    kinds = [kind for kind, _ in Counter(as_text.values()).most_common() if kind != "null"]
    usual = json.loads(kinds[0]) if kinds else {"algorithm": "no_quant"}
    section = dict(usual)
    if overrides := [{"match": _patterns(as_text, kind), **json.loads(kind)} for kind in kinds[1:]]:
        section["overrides"] = overrides
    if kinds and (unquantized := _patterns(as_text, "null")):
        section["ignore"] = unquantized
    if architecture.output == "tokens" and (head := settings_of(architecture.head, modules.names(architecture.head))):
        section["head"] = head["algorithm"] if head != usual and [*head] == ["algorithm"] else SAME_ALGORITHM
        if head != usual and section["head"] == SAME_ALGORITHM:
            section["overrides"] = [*overrides, {"match": [architecture.head], **head}]
    attentions = (architecture.module_name(n, architecture.attention(n).path) for n in architecture.cached_layers)
    if len(caches := {recipe.cache_of(modules.names(name)) for name in attentions}) > 1:
        raise Refusal("the recipe's [kv]_bmm_quantizer differs between layers, which quantrun cannot honour.")
    if quantized := caches - {"none"}:
        section["kv_cache"] = quantized.pop()
    if section == {"algorithm": "no_quant"}:
        raise Refusal("the recipe's targets take in none of this model's linears.")
    return section


def _beyond_reach(model: ModelConfig) -> Iterator[str]:
    """Yield the modules with a matrix that no job quantizes."""
    architecture = model.architecture
    yield from filter(None, (architecture.embedding, *architecture.other_matrices))
    for name, tensor in model.tensors.items():
        if name.endswith(".weight") and len(tensor.shape) == 2 and architecture.is_of_tower(name):
            yield name.removesuffix(".weight")
    for index, layer in enumerate(architecture.by_layer):
        yield from (architecture.module_name(index, path) for group, _ in layer.left_alone for path in group.linears)


def _named(settings: Settings) -> Settings:
    """Return the settings with the name of an algorithm in place of its scheme and method, if it has one."""
    pair = {key: settings[key] for key in ("scheme", "method")}
    name = next((name for name, algorithm in ALGORITHMS.items() if algorithm == Algorithm(**pair)), None)
    return ({"algorithm": name} if name else pair) | {key: settings[key] for key in settings if key not in pair}


def _globs(name: str) -> list[str]:
    """Return patterns for a linear: in all layers and experts, in all of its layer's experts, and for it alone."""
    return [re.sub(r"\b\d+\b", "*", name), re.sub(r"(?<=experts\.)\d+", "*", name), name]


def _patterns(kind_of: dict[str, str], kind: str) -> list[str]:
    """Return few patterns that select the linears of this kind, and none of another."""
    others, is_safe = [name for name in kind_of if kind_of[name] != kind], dict[str, bool]()
    chosen: dict[str, None] = {}
    for name in (name for name in kind_of if kind_of[name] == kind):
        for pattern in _globs(name):
            if pattern not in is_safe:
                is_safe[pattern] = not fnmatch.filter(others, pattern)
            if is_safe[pattern]:
                chosen[pattern] = None
                break
    return list(chosen)
