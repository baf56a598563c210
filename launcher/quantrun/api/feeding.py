"""From a caller's dataset, loader or calibration function to the `data` section of a job."""

import functools
import inspect
import random
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import torch
from torch.utils.data import DataLoader, IterableDataset

from quantrun.data.held_out import evaluation_size, share_to_hold_out
from quantrun.data.model_inputs import as_data_section, kept_pixels, pixels_of, sequences_of
from quantrun.data.samples import Samples
from quantrun.errors import Refusal, first_line
from quantrun.job import Job
from quantrun.planning.plan import Plan

# All else is dropped before a collator sees a tokenized record.
_MODEL_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "labels",
    "pixel_values",
    "image_grid_thw",
    "pixel_attention_mask",
)
# Short records may be packed, and some may be unusable.
_RECORDS_PER_SAMPLE = 20


class _Collector:
    def __init__(self, job: Job, plan: Plan, root: Path) -> None:
        self.samples, self._job, self._plan, self._root = Samples([]), job, plan, root

    def add(self, inputs: Mapping[str, Any]) -> None:
        given = {name: torch.as_tensor(inputs[name]) for name in _MODEL_INPUTS[:3] if inputs.get(name) is not None}
        # A multiple-choice model takes [samples, choices, positions].
        if "input_ids" in given and given["input_ids"].dim() == 3:
            given = {name: own.flatten(0, 1) for name, own in given.items()}
        positions = given.get("position_ids")
        positions = positions if positions is not None and positions.dim() <= 2 else None
        sequences = list(sequences_of(given.get("input_ids"), positions, given.get("attention_mask")))
        if pixels := pixels_of(dict(inputs), self._plan.source.takes_images, len(sequences)):
            self.samples.pictures[len(self.samples.sequences)] = kept_pixels(pixels, self._root / "pixels")
        self.samples.sequences.extend(sequences)

    def section(self, most: int) -> dict[str, Any]:
        """A share is left over for the evaluation."""
        if not (count := len(self.samples.sequences)):
            raise Refusal("the calibration gave the model no tokens.")
        job, section = self._job, as_data_section(self.samples, self._root)
        spare = 0 if job.evaluation.source else share_to_hold_out(evaluation_size(job)[0], count)
        seq_len = job.data.seq_len or min(section["seq_len"], self._plan.source.max_positions or section["seq_len"])
        return {**section, "samples": min(most, count - spare), "seq_len": seq_len}


def record_calls(
    calibration_fn: Callable[[Any], object], model: Any, job: Job, plan: Plan, root: Path
) -> dict[str, Any]:
    """`model` is a twin of the caller's, and really runs. Of a generation, only the prompt counts."""
    collector, forward, modes = (
        _Collector(job, plan, root),
        model.forward,
        {own: own.training for own in model.modules()},
    )

    @functools.wraps(forward)
    def recorded(*arguments: Any, **options: Any) -> Any:
        inputs = dict(zip(inspect.signature(forward).parameters, arguments, strict=False)) | options
        if (cache := inputs.get("past_key_values")) is None or not cache.get_seq_length():
            collector.add(inputs)
        return forward(*arguments, **options)

    model.forward = recorded
    try:
        with torch.no_grad():
            calibration_fn(model.eval())
    finally:
        for module, mode in modes.items():
            module.training = mode
    return collector.section(job.data.samples)


def data_section(data: Any, collator: Any, job: Job, plan: Plan, root: Path) -> dict[str, Any]:
    if isinstance(data, Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        parts = f" Give one of its parts: {', '.join(map(str, data))}." if isinstance(data, Mapping) else ""
        raise Refusal(f"data is a {type(data).__name__}, not a dataset, a list or a loader.{parts}")
    if isinstance(data, DataLoader) and collator:
        raise Refusal("a data loader has a collator of its own. Leave out the other.")
    wanted, items = job.data.samples + evaluation_size(job)[0], _in_random_order(data, job.data.seed)
    if (first := next(items, None)) is None:
        raise Refusal("data is empty.")
    items = chain([first], items)
    is_raw = isinstance(first, str) or (isinstance(first, Mapping) and "input_ids" not in first)
    if is_raw and not collator and not isinstance(data, DataLoader):
        is_slow = isinstance(first, Mapping) and any(hasattr(value, "getbands") for value in first.values())
        return {"source": _saved_records(islice(items, wanted * (2 if is_slow else _RECORDS_PER_SAMPLE)), root)}
    if collator:
        items = _collated(items, collator, 1 if plan.source.takes_images else job.data.batch_size, is_raw)
    collector = _Collector(job, plan, root)
    for item in items:
        try:
            collector.add(_as_inputs(item))
        except (TypeError, ValueError, RuntimeError) as error:
            raise Refusal(f"a batch of the data holds no tensors of token ids: {first_line(error)}.") from error
        if len(collector.samples.sequences) >= wanted:
            break
    return collector.section(job.data.samples)


def _in_random_order(data: Any, seed: int) -> Iterator[Any]:
    """What cannot be indexed keeps its own."""
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    return (data[n] for n in random.Random(seed).sample(range(len(data)), len(data))) if is_indexed else iter(data)


def _collated(records: Iterator[Any], collator: Any, size: int, is_raw: bool) -> Iterator[Any]:
    while batch := list(islice(records, size)):
        if not is_raw and isinstance(batch[0], Mapping):
            batch = [{name: value for name, value in record.items() if name in _MODEL_INPUTS} for record in batch]
        yield collator(batch)


def _as_inputs(item: Any) -> Mapping[str, Any]:
    """A TensorDataset gives the ids, and then perhaps their mask."""
    if isinstance(item, Mapping):
        inputs = {name: item[name] for name in _MODEL_INPUTS if item.get(name) is not None and name != "labels"}
        if isinstance(ids := inputs.get("input_ids"), list) and ids and isinstance(ids[0], torch.Tensor):
            raise Refusal("the loader gives input_ids as a list of columns. Use dataset.with_format('torch').")
        return {name: torch.as_tensor(value) for name, value in inputs.items()}
    if isinstance(item, Sequence) and item and isinstance(item[0], Mapping):
        return _as_inputs(item[0])
    if not isinstance(item, Sequence) or not item or not isinstance(item[0], torch.Tensor):
        return {"input_ids": torch.as_tensor(item)}
    masks = (own for own in item[1:2] if getattr(own, "shape", None) == item[0].shape and own.max() <= 1)
    return {"input_ids": item[0], "attention_mask": next(masks, None)}


def _saved_records(items: Iterable[Any], root: Path) -> str:
    """Their shape is recognized like that of any other source."""
    plain = ({"text": own} if isinstance(own, str) else own for own in items)
    records = [
        {key: value.tolist() if hasattr(value, "tolist") else value for key, value in own.items()} for own in plain
    ]
    try:
        columns = dict.fromkeys(key for record in records for key in record)
        dataset = datasets.Dataset.from_dict({key: [record.get(key) for record in records] for key in columns})
    except (TypeError, ValueError) as error:
        raise Refusal(f"the records of the data do not form a table: {first_line(error)}.") from error
    folder, partial = root / f"data-{dataset._fingerprint}", root / ".data.partial"
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        dataset.save_to_disk(partial)
        partial.rename(folder)
    return str(folder)
