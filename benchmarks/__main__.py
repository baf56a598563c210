import typer

from benchmarks.census.command import census
from benchmarks.compare import compare, compare_experts
from benchmarks.counting import counts
from benchmarks.encoders import encoder
from benchmarks.exporting import export, export_cores, export_in_run
from benchmarks.fidelity import fidelity
from benchmarks.memory import memory
from benchmarks.planning import plan
from benchmarks.reading import reading
from benchmarks.sampling import sampling
from benchmarks.scaling import evaluation, many_experts, ranks, samples
from benchmarks.tuning import tuning
from benchmarks.vision import vision

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    compare,
    compare_experts,
    many_experts,
    counts,
    reading,
    ranks,
    samples,
    evaluation,
    sampling,
    memory,
    plan,
    export,
    export_in_run,
    export_cores,
    fidelity,
    vision,
    tuning,
    encoder,
    census,
):
    app.command()(command)

if __name__ == "__main__":
    app(prog_name="scripts/benchmark")
