"""Starting a job's ranks on this machine with torchrun's agent, alone or as one of srun's tasks."""

import logging
import math
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from quantrun.config.job import Job
from quantrun.errors import QuantrunError, RunFailure, Stopped, first_line, printable
from quantrun.launch.exiting import end_with
from quantrun.launch.rank import Command
from quantrun.launch.watchdog import STOP_SIGNALS
from quantrun.process.environment import NO_THREAD_CACHE, SrunTask, without_collecting
from quantrun.process.host import granted_cores
from quantrun.store.run_folder import DEFAULT_MEMORY_ADVICE, RUN_FOLDER_VARIABLE, Ending, RankState, RunFolder

# Ranks die at once when the agent tells them to. This only bounds the wait for one that is frozen.
_SHUTDOWN_SECONDS = 5
_SILENT_SECONDS_IN_A_STOP = 12
# The agent ends its ranks on this signal, without letting them save.
_ABORT = signal.SIGUSR2


def launch(job: Job, command: Command, ranks: int, task: SrunTask | None = None) -> None:
    """Start `ranks` ranks on this machine and return when the job is done. If it fails, exit with the first cause."""
    with tempfile.TemporaryDirectory(prefix="quantrun-") as scratch:
        folder = RunFolder.of_launcher() or RunFolder(Path(scratch))
        job_file = Path(scratch, "job.json")
        job_file.write_text(job.model_dump_json(), encoding="utf-8")
        os.environ[RUN_FOLDER_VARIABLE] = str(folder.path)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, granted_cores(task.per_node if task else 1) // ranks)))
        os.environ["GLIBC_TUNABLES"] = ":".join(filter(None, [NO_THREAD_CACHE, os.environ.get("GLIBC_TUNABLES")]))
        if task is None or task.nodes == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        with _passing_on_stops(folder, job.parallel.connect_minutes):
            failure = _run_agent(command, job_file, ranks, task, folder, job.parallel.connect_minutes)
        # A rank that had to be ended after the job was done changes nothing.
        if failure and folder.current().ending() != Ending(0, ""):
            end_with(failure, folder)


def _run_agent(
    command: Command, job_file: Path, ranks: int, task: SrunTask | None, folder: RunFolder, minutes: float
) -> QuantrunError | None:
    """Run torchrun's agent until the ranks have ended, and return the error if they did not succeed."""
    with without_collecting():
        from torch.distributed import DistError
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    # The agent would print a page about every rank that it had to stop, and about an export that outlasts its
    # wait for the other nodes. Its modules set their own levels.
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed")]:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    rendezvous: dict[str, Any] = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    if task:
        # Static, since c10d would silently join another job that has the same port, and number the nodes anew.
        rendezvous = {"rdzv_backend": "static", "rdzv_endpoint": task.endpoint, "rdzv_timeout": math.ceil(60 * minutes)}
        rendezvous["rdzv_configs"] = {"rank": task.number}
    config = LaunchConfig(
        min_nodes=task.count if task else 1,
        max_nodes=task.count if task else 1,
        nproc_per_node=ranks,
        run_id=task.step if task else job_file.parent.name,
        max_restarts=0,
        signals_to_handle=f"{_ABORT.name},SIGQUIT",
        logs_specs=DefaultLogsSpecs(log_dir=str(job_file.parent)),
        **rendezvous,
    )
    # Older agents, such as torch 2.11's, have no such setting and wait 30 seconds.
    config.shutdown_timeout = _SHUTDOWN_SECONDS
    try:
        with _meeting_the_other_tasks(task, ranks, minutes):
            # -P: a file in the working directory must not stand in for a library.
            elastic_launch(config, sys.executable)("-P", "-m", "quantrun", *command.arguments(job_file))
    except SignalException:
        return Stopped()
    except RunFailure as failure:
        # Report it here, while the store is still open: otherwise the other tasks would say that they lost it.
        end_with(RunFailure(f"{socket.gethostname()} could not meet the other nodes: {failure}"), folder)
    except DistError as error:
        return RunFailure(
            f"{socket.gethostname()} could not meet the other nodes at {config.rdzv_endpoint}: {first_line(error)}. "
            "MASTER_ADDR and MASTER_PORT choose another place."
        )
    except ChildFailedError as error:
        # The ranks are listed as the agent found them: first those that ended by themselves.
        return _cause_from_exit_codes({rank: failure.exitcode for rank, failure in error.failures.items()}, folder)
    return None


@contextmanager
def _meeting_the_other_tasks(task: SrunTask | None, ranks: int, minutes: float) -> Iterator[None]:
    """Wait for srun's other tasks at the store that the agents will use. The agents cannot say who is missing."""
    from quantrun.distributed.rendezvous import Rendezvous, open_store

    if task is None:
        yield
        return
    host, _, port = task.endpoint.rpartition(":")
    store = open_store(host, int(port), task.number == 0, minutes, prefix=task.step)
    Rendezvous(store, task.number, task.count, minutes, ranks).meet()
    yield
    if task.number == 0:
        # Keep the store open after the last barrier, or agents that are still passing it would print a stack trace.
        time.sleep(1)


def _cause_from_exit_codes(exit_codes: dict[int, int], folder: RunFolder) -> QuantrunError:
    """Describe how the first failed rank ended.

    The user sees this only if no rank recorded a cause, which a rank that was killed cannot do.
    """
    rank, code = next(iter(exit_codes.items()))
    if -code in STOP_SIGNALS:  # The signal came before the rank's watchdog had started.
        return Stopped()
    state = folder.current().rank(rank)
    doing, advice = (state.doing, state.memory_advice) if state else ("starting", DEFAULT_MEMORY_ADVICE)
    names = {number.value: number.name for number in signal.Signals}
    how = f"was killed by {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
    hint = f" Memory may have run out. {advice}." if code == -signal.SIGKILL else ""
    return RunFailure(f"rank {rank} on {socket.gethostname()} {how} while {doing}.{hint}")


def _note_frozen_rank(run: RunFolder, silent: Counter[RankState]) -> None:
    """Record and print that a rank on this node is frozen, if one is. The ranks can only save and stop together.

    It is called once a second during a stop. `silent` counts the seconds for which each heartbeat has been the latest.
    """
    states = [state for state in run.ranks() if state.is_here and not state.done]
    silent.update(states)
    if frozen := next((state for state in states if silent[state] > _SILENT_SECONDS_IN_A_STOP), None):
        message = frozen.why_nothing_was_saved
        if run.note_ending(Ending(Stopped.exit_code, message)):
            print(f"error: {printable(message)}", file=sys.stderr, flush=True)


@contextmanager
def _passing_on_stops(folder: RunFolder, connect_minutes: float) -> Iterator[None]:
    """Turn stop signals into a stop request by file, and kill ranks that linger once the run has ended.

    A file reaches the ranks of all nodes, whichever processes Slurm signals.
    """
    over = threading.Event()

    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and folder.stop_requested:
            os.kill(os.getpid(), _ABORT)
        elif number == signal.SIGINT:
            print("\nSaving, and then stopping. Ctrl-C again stops at once.", file=sys.stderr, flush=True)
        folder.request_stop()

    def end_frozen_ranks() -> None:
        silent = Counter[RankState]()
        while not over.wait(1):
            run = folder.current()
            if folder.stop_requested or run.stop_requested:
                _note_frozen_rank(run, silent)
            ending = run.ending()
            if ending and not over.wait(_SHUTDOWN_SECONDS if ending.exit_code else 60 * connect_minutes):
                os.kill(os.getpid(), _ABORT)
                # Older agents would wait 30 seconds for a frozen rank, which their signal cannot end.
                for child in psutil.Process().children() if not over.wait(_SHUTDOWN_SECONDS) else ():
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                return

    def abort(number: int, frame: object) -> None:
        raise KeyboardInterrupt

    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it.
    for number in (*STOP_SIGNALS, *hangup):
        signal.signal(number, on_signal)
    signal.signal(_ABORT, abort)
    threading.Thread(target=end_frozen_ranks, daemon=True).start()
    try:
        yield
    finally:
        over.set()
        signal.signal(_ABORT, signal.SIG_IGN)
