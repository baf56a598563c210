"""What it costs to take samples from a large file."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import psutil
import typer

from quantrun.process.host import peak_host_memory
from quantrun.units import describe_bytes

ALLOWED_BYTES = 300 * 10**6
_RECORD_CHARACTERS = 2000


def _write(path: Path, text: str, size: int) -> None:
    pieces = [text[start : start + _RECORD_CHARACTERS] for start in range(0, len(text), _RECORD_CHARACTERS)]
    texts = (f"{number} {pieces[number % len(pieces)]}" for number in range(size // _RECORD_CHARACTERS))
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        # As one row group, which is the hardest case.
        table = pyarrow.table({"text": pyarrow.array(texts, pyarrow.large_string())})
        pyarrow.parquet.write_table(table, path, compression="none", row_group_size=len(table))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["id", "text"]])
            csv.writer(file).writerows(enumerate(texts))
        elif path.suffix == ".json":
            file.writelines(f"{',' if n else '['}{json.dumps({'text': record})}" for n, record in enumerate(texts))
            file.write("]")
        else:
            file.writelines(
                f"{json.dumps({'text': record}) if path.suffix == '.jsonl' else record}\n" for record in texts
            )


def _measure(path: str, tokenizer_name: str) -> None:
    from transformers import AutoTokenizer

    from quantrun.config.job import DataSection
    from quantrun.data.select import choose_samples

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    samples = choose_samples(DataSection(source=path, samples=512), 512, tokenizer)
    print(len(samples.sequences), peak_host_memory() - before, round(time.perf_counter() - started))


def sampling(
    data: Annotated[Path, typer.Option(help="Text, which is repeated to fill the files.")],
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    gigabytes: float = 2,
) -> None:
    """Peak memory beyond the imports and the tokenizer for 512 samples, by kind of file. Fails at 300 MB."""
    peaks = []
    for suffix in (".txt", ".jsonl", ".json", ".csv", ".parquet"):
        with tempfile.TemporaryDirectory(prefix="quantrun-sampling-") as scratch:
            _write(path := Path(scratch, f"data{suffix}"), data.read_text(encoding="utf-8"), int(gigabytes * 10**9))
            command = [sys.executable, "-m", "benchmarks.sampling", str(path), tokenizer]
            samples, peak, seconds = map(int, subprocess.check_output(command).split())
            size = describe_bytes(path.stat().st_size)
        print(f"{suffix:<9} {size}: {samples} samples, {describe_bytes(peak)}, {seconds} s", flush=True)
        peaks.append(peak)
    if max(peaks) >= ALLOWED_BYTES:
        raise SystemExit(f"A reader took {describe_bytes(ALLOWED_BYTES)} or more.")


if __name__ == "__main__":
    _measure(*sys.argv[1:3])
