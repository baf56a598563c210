"""Checks that the ranks belong together. Nodes may have been given other files, or see other file systems."""

import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantrun import __version__
from quantrun.engine.collectives import World
from quantrun.errors import RunFailure
from quantrun.job import Job
from quantrun.journal import Journal
from quantrun.planning.plan import Plan
from quantrun.run.preparation import Prepared

# NFS may keep saying for this long that a new file does not exist.
_SECONDS_TO_APPEAR = 60


def check_same_job(job: Job, world: World) -> None:
    settings: dict[str, Any] = {"quantrun's version": __version__}
    settings |= {f"{name}.{key}": value for name, keys in job.model_dump().items() for key, value in keys.items()}
    first = world.from_rank_zero(lambda: settings)
    differing = [key for key in first if settings.get(key) != first[key] and key != "engine.spill_dir"]
    problems = [
        f"{_own(world)} runs another job than rank 0: {key} is {settings.get(key)!r:.200} there, and "
        f"{first[key]!r:.200} on rank 0. Give all ranks the same job file and flags."
        for key in differing
    ]
    # It is often on each node's own disk.
    if job.engine.spill_dir and not Path(job.engine.spill_dir).expanduser().is_dir():
        problems.append(f"engine.spill_dir is {job.engine.spill_dir}, which is not a folder for {_own(world)}.")
    world.refuse_together(next(iter(problems), None))


def check_same_files(prepared: Prepared, world: World) -> None:
    plan, folder = prepared.plan, prepared.folder

    def leave_mark() -> tuple[str, dict[str, int]]:
        (folder.path / "mark").write_text(mark := uuid.uuid4().hex)
        return mark, {str(file): file.stat().st_size for file in plan.source.weight_files}

    mark, sizes = world.from_rank_zero(leave_mark)

    def problem() -> str | None:
        if folder.read("mark") != mark:
            return f"{_own(world)} does not share the output folder {plan.output.root} with rank 0."
        unseen = [
            file for file in plan.source.weight_files if not file.exists() or file.stat().st_size != sizes[str(file)]
        ]
        return f"{_own(world)} does not see {unseen[0]} as rank 0 does." if unseen else None

    found = _lasting(problem, plan)
    world.refuse_together(found and f"{found} Put it on a file system that all nodes mount at the same path.")
    # A node may have a copy of its own, with other times. Rank 0 goes on holding the files to what was planned.
    if world.rank:
        plan.source.note_files()


def check_journal_is_seen(plan: Plan, world: World) -> None:
    """Other nodes have only just written some of it."""
    journal, layers = Journal(plan.output.journal), plan.source.architecture.layers
    files = [journal.path(own.name, entry) for own in plan.candidates for entry in own.entries(layers)]
    if unseen := _lasting(lambda: next((str(file) for file in files if not file.exists()), None), plan):
        raise RunFailure(f"{_own(world)} does not see {unseen}, which another rank wrote. Run the job again.")


def _lasting(problem: Callable[[], str | None], plan: Plan) -> str | None:
    deadline = time.monotonic() + min(_SECONDS_TO_APPEAR, 60 * plan.job.parallel.timeout_minutes)
    while (found := problem()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return found


def _own(world: World) -> str:
    return f"rank {world.rank} on {socket.gethostname()}"
