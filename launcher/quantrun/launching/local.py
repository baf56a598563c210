"""Starting a job's ranks on this machine with torchrun's agent."""

import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

from quantrun.environment import NO_THREAD_CACHE
from quantrun.errors import QuantrunError, RunFailure, UnexpectedFailure
from quantrun.job import Job
from quantrun.launching.status import StatusFolder
from quantrun.planning.host import usable_cores

# Ranks die at once on SIGTERM. This only bounds the wait for one that is stuck in the kernel.
_SHUTDOWN_SECONDS = 5


def launch(job: Job, ranks: int) -> None:
    """Returns when the job is done. If it is not, raises the first cause."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    # The agent would print a page about every rank that it had to stop.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="quantrun-") as folder:
        status = StatusFolder(Path(folder))
        job_file = status.path / "job.json"
        job_file.write_text(job.model_dump_json(), encoding="utf-8")
        os.environ.update(status.environment())
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ["GLIBC_TUNABLES"] = ":".join(filter(None, [NO_THREAD_CACHE, os.environ.get("GLIBC_TUNABLES")]))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=status.path.name,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            shutdown_timeout=_SHUTDOWN_SECONDS,
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        try:
            # -P: a file in the working directory must not stand in for a library.
            elastic_launch(config, sys.executable)("-P", "-m", "quantrun", "run", str(job_file))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            by_time = sorted(error.failures.items(), key=lambda failure: failure[1].timestamp)
            raise first_cause({rank: failure.exitcode for rank, failure in by_time}, status) from None


def first_cause(exit_codes: dict[int, int], status: StatusFolder) -> QuantrunError:
    """A rank that was killed could record nothing, and its peers record only a lost connection."""
    # SIGTERM is how the agent stops the survivors.
    killed = [rank for rank, code in exit_codes.items() if code < 0 and code != -signal.SIGTERM]
    reported = status.first_failure()
    if reported and not (killed and isinstance(reported, UnexpectedFailure)):
        return reported
    rank = (killed or list(exit_codes))[0]
    code = exit_codes[rank]
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    hint = " If memory ran out, lower engine.window or --batch-size." if code == -signal.SIGKILL else ""
    return RunFailure(f"rank {rank} {how} while {status.activity(rank)}.{hint}")
