"""What this machine offers a process, within the limits of its container or Slurm job."""

import os
import subprocess
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The hierarchy's folder, the file with the limit, and the line of memory.stat that cannot be reclaimed.
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "total_rss")
_CGROUP_V2 = ("", "memory.max", "anon")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def granted_cores(tasks: int = 1) -> int:
    """Return how many cores each of a node's tasks may use. Where Slurm binds none to cores, each sees the node's."""
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(int(granted) // tasks if granted.isdecimal() else usable_cores(), usable_cores())


def visible_gpu_memory() -> list[int]:
    """Return the free bytes on each visible GPU. It asks nvidia-smi, which is quicker than importing torch."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        int(mebibytes) * 2**20
        for index, uuid, mebibytes in (line.split(", ") for line in listed.splitlines())
        if visible is None or {index, uuid} & {*visible.split(",")}
    ]


def free_host_memory() -> int:
    """Return the bytes of host memory that are available within this process's cgroup limits."""
    membership = Path("/proc/self/cgroup")
    headroom = cgroup_headroom(membership.read_text(), _CGROUP_ROOT) if membership.exists() else []
    return max(0, min([psutil.virtual_memory().available, *headroom]))


def cgroup_headroom(membership: str, root: Path) -> list[int]:
    """Return the bytes left under each memory limit of the process's cgroups and their parents.

    `membership` is the text of /proc/self/cgroup. Slurm sets its limit on a parent of the task's group.
    """
    headroom = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        hierarchy, limit_file, used_key = _CGROUP_V1 if controllers else _CGROUP_V2
        cgroup = Path(group.lstrip("/"))
        for level in (cgroup, *cgroup.parents):
            folder = root / hierarchy / level
            try:
                limit = int((folder / limit_file).read_text())
                usage = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # Not mounted here, or the limit is "max".
                continue
            headroom.append(limit - int(usage.get(used_key, 0)))
    return headroom


def peak_host_memory() -> int:
    """Return this process's peak resident bytes. getrusage would also count the parent's from before the exec."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status.get("VmHWM", status["VmRSS"]).split()[0]) * 1024
