"""One other tool's runs. Each follows one on a small model, so that its kernels are built, as quantrun's are."""

import json
import sys
from pathlib import Path

from benchmarks.peers import PEERS, Trial
from benchmarks.workload import Workload


def main(folder: Path, workload: Workload, names: list[str]) -> None:
    small = workload.model_copy(update={"model": str(folder / "small"), "samples": 4})
    for name in names:
        for own in (small, workload):
            PEERS[name](trial := Trial(own, folder / "peer"))
        (folder / f"{name}.json").write_text(json.dumps(trial.seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Workload.model_validate_json(sys.argv[2]), sys.argv[3:])
