"""The project's own rules: which way imports point, and that the docs and examples match the code."""

import ast
import re

import pytest

from quantrun.config.job import QuantizationSection, job_keys
from quantrun.formats.registry import FORMATS
from quantrun.models.architecture import Architecture
from quantrun.models.families import FAMILIES
from quantrun.plan.recipes import resolve_quantization
from quantrun.quant.algorithms import ALGORITHMS
from quantrun.quant.schemes import SCHEMES
from tests.support.models import ROOT

PACKAGE = ROOT / "launcher" / "quantrun"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A module may import from its own line and from those below.
LEVELS = [
    "__main__ __init__ cli",
    "api nemo",
    "launching slurm",
    "run",
    "engine exporters verification page",
    "planning solvers",
    "sources data journal output output_paths staging inventory snapshot",
    "job job_file job_values algorithms schemes formats trtllm_names families quantized packing "
    "accuracy activity atomic errors environment redaction run_folder units versions job_schema json_object "
    "hub_errors",
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names.split()}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    for file in PACKAGE.rglob("*.py"):
        own = LEVEL_OF[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        used = [name.split(".")[1] for name in imports(file) if name.startswith("quantrun.")]
        assert all(LEVEL_OF[name] >= own for name in used), (file, used)


@pytest.mark.parametrize(
    ("library", "owners"),
    [
        ("megatron", {"megatron.py"}),
        ("torch.distributed", {"collectives.py", "rendezvous.py", "local.py", "distcp.py"}),
    ],
)
def test_a_librarys_internals_are_touched_in_one_place(library, owners):
    users = {file.name for file in PACKAGE.rglob("*.py") if any(name.startswith(library) for name in imports(file))}
    assert users == owners


def test_every_key_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    # One row lists the keys that the evaluation shares with the data.
    shared = next(line for line in text.splitlines() if line.startswith("| `evaluation.config`"))
    missing = [name for name in job_keys() if f"| `{name}`" not in text]
    assert [name for name in missing if f"`{name.removeprefix('evaluation.')}`" not in shared] == []


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_table_of_algorithms_says_what_the_code_does(name):
    section = QuantizationSection(algorithm=name)
    model = Architecture(FAMILIES["llama"], 1, 128, 128, 1, 1, 128, 1, None, tied=False)
    (candidate,) = resolve_quantization(section, model).candidates
    scheme, method, _ = ALGORITHMS[name]
    row = f"| `{name}` | {scheme} | {method} | {'yes' if candidate.needs_data else 'no'} |"
    assert row in (ROOT / "docs" / "algorithms.md").read_text()


def format_table():
    def engine(name, takes):
        limits = [f"{'/'.join(map(str, takes.bits))} bits"] if takes.bits else []
        limits += [f"group {'/'.join(map(str, takes.group_sizes))}"] if takes.group_sizes else []
        if takes.asymmetric_bits is not None:
            limits.append(f"asymmetric at {takes.asymmetric_bits[0]} bits" if takes.asymmetric_bits else "symmetric")
        return f"{name} ({', '.join(limits)})" if limits else name

    tables = FORMATS.values()
    rows = {"Scheme": [[f"`{name}`"] for name in FORMATS], "---": [["---"]] * len(FORMATS)}
    rows |= {
        name: [[engine(*row) for row in table.schemes.get(name, {}).items()] for table in tables] for name in SCHEMES
    }
    rows["several in one model"] = [table.mixes for table in tables]
    rows |= {
        f"{name} KV cache": [table.kv_caches.get(name, ()) for table in tables] for name in ("fp8", "int8", "nvfp4")
    }
    return "\n".join(f"| {name} | {' | '.join(map(', '.join, cells))} |" for name, cells in rows.items())


def test_the_table_of_formats_says_what_the_code_does():
    assert format_table() in (ROOT / "docs" / "formats.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
