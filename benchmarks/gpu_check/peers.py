"""Another tool's whole job, as a process: it loads, calibrates, evaluates and exports."""

import json
import sys
from pathlib import Path

from benchmarks.peers import PEERS, Trial
from benchmarks.workload import Workload


def main(name: str, workload: Workload, evaluated_samples: int, folder: Path) -> None:
    PEERS[name](trial := Trial(workload, folder / "checkpoint", evaluated_samples))
    (folder / "figures.json").write_text(json.dumps({"calibrate_and_solve": round(trial.seconds, 1), "kl": trial.kl}))


if __name__ == "__main__":
    main(sys.argv[1], Workload.model_validate_json(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
