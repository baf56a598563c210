"""A distributed checkpoint's tensors under their Hugging Face names, each as the chunks that hold it."""

import re
from dataclasses import dataclass

from quantrun.errors import Refusal
from quantrun.sources.architecture import Architecture
from quantrun.sources.headers import DTYPES, StoredTensor
from quantrun.sources.nemo import names
from quantrun.sources.nemo.index import Chunk, Index, check_whole
from quantrun.sources.nemo.names import Rows

_EMBEDDING_KEY = re.compile(rf"((?:module\.|model\.)*){re.escape(names.EMBEDDING)}\.weight")
# Training state, and the scaling history that Transformer Engine keeps for training in FP8.
_NO_PARAMETER = re.compile(r"^(chained_\d+\.)?(optimizer|rng_state|rerun_state_machine)|_extra_state")
_KEYS_SHOWN = 3


@dataclass(frozen=True)
class ChunkedTensor(StoredTensor):
    chunks: tuple[Chunk, ...]
    rows: Rows
    # Its place on the first axis, where all layers are stacked under one key.
    layer: int | None


class TensorFinder:
    """Remembers which keys were asked for."""

    def __init__(self, index: Index) -> None:
        self.index, self._used = index, dict[str, None]()
        self.prefix = next((found[1] for key in index.tensors if (found := _EMBEDDING_KEY.fullmatch(key))), "module.")

    def key(self, path: str, layer: int | None = None) -> str:
        return self.prefix + (path if layer is None else f"{names.LAYERS}.{layer}.{path}")

    def shape(self, path: str, layer: int | None = None) -> tuple[int, ...] | None:
        found = self._find(path, layer)
        return self.index.tensors[found[0]].shape[found[1] is not None :] if found else None

    def _find(self, path: str, layer: int | None) -> tuple[str, int | None] | None:
        if (own := self.key(path, layer)) in self.index.tensors:
            return own, None
        stacked = self.index.tensors.get(key := self.key(f"{names.LAYERS}.{path}"))
        return (key, layer) if layer is not None and stacked and stacked.shape[:1] > (layer,) else None

    def take(self, path: str, layer: int | None, stored: tuple[int, ...], length: int, rows: Rows) -> ChunkedTensor:
        """`length` of the rows of a tensor that must have the shape `stored`."""
        if not (found := self._find(path, layer)):
            raise Refusal(f"the model's config calls for {self.key(path, layer)}, which {self.index.folder} lacks.")
        (key, place), shape = found, self.shape(path, layer) or ()
        if shape != stored:
            raise Refusal(
                f"{key} in {self.index.folder} has the shape {list(shape)}, but the config calls for {list(stored)}."
            )
        tensor = self.index.tensors[key]
        if key not in self._used:
            check_whole(self.index, [key])
            self._used[key] = None
        if tensor.dtype not in DTYPES:
            raise Refusal(f"{key} in {self.index.folder} has the unsupported dtype {tensor.dtype:.40}.")
        chunks = tuple(c for c in tensor.chunks if place is None or 0 <= place - c.origin[0] < c.shape[0])
        return ChunkedTensor(tensor.dtype, (length, *stored[1:]), chunks[0].span.file, chunks, rows, place)

    def unused(self) -> list[str]:
        return sorted(key for key in self.index.tensors if key not in self._used and not _NO_PARAMETER.search(key))


def model_tensors(finder: TensorFinder, architecture: Architecture) -> dict[str, ChunkedTensor]:
    family, hidden, tensors = architecture.family, architecture.hidden, {}
    for name, path in {family.embedding: names.EMBEDDING, family.head: names.HEAD}.items():
        if name == family.embedding or not architecture.tied:
            # Megatron pads the vocabulary until its ranks divide it.
            padded = max((finder.shape(f"{path}.weight") or (0,))[0], architecture.vocabulary)
            tensors[f"{name}.weight"] = finder.take(
                f"{path}.weight", None, (padded, hidden), architecture.vocabulary, Rows()
            )
    tensors[f"{family.final_norm}.weight"] = finder.take(f"{names.FINAL_NORM}.weight", None, (hidden,), hidden, Rows())
    for layer in range(architecture.layers):
        tensors |= {family.module_name(layer, path): t for path, t in _layer(finder, architecture, layer).items()}
    for key, tensor in finder.index.tensors.items():
        is_stacked = key.startswith(finder.key(names.LAYERS)) and key.endswith(f"{names.LAYERS}.mlp.linear_fc2.weight")
        if key.startswith(finder.key("", architecture.layers)) or (
            is_stacked and tensor.shape[0] > architecture.layers
        ):
            raise Refusal(f"the model's config has {architecture.layers} layers, but {finder.index.folder} holds more.")
    return tensors


def _layer(finder: TensorFinder, architecture: Architecture, layer: int) -> dict[str, ChunkedTensor]:
    tensors = {}
    for path, width in architecture.norm_widths().items():
        keys = names.NORM_WEIGHTS[path]
        key = next((key for key in keys if finder.shape(key, layer)), keys[0])
        tensors[f"{path}.weight"] = finder.take(key, layer, (width,), width, Rows())
    for group in architecture.family.groups:
        lengths = {path: architecture.linear_shapes()[path][0] for path in group.linears}
        placed = names.interleaved(lengths, names.turns_of(group, architecture))
        for path, half in zip(group.linears, "wvv", strict=False):
            for part in ("weight", "bias") if path in architecture.biased else ("weight",):
                key, shape = (
                    f"{names.LINEARS[group.name]}.{part}",
                    architecture.group_shape(group)[: 1 + (part == "weight")],
                )
                if finder.shape(
                    f"{key}_{half}", layer
                ):  # Newer Megatron can keep the gate and the up projection apart.
                    tensor = finder.take(f"{key}_{half}", layer, (lengths[path], *shape[1:]), lengths[path], Rows())
                else:
                    tensor = finder.take(key, layer, shape, lengths[path], placed[path])
                tensors[f"{path}.{part}"] = tensor
    return tensors


def adapter_refusal(folder: object) -> Refusal:
    return Refusal(
        f"{folder} holds a LoRA adapter that is not merged. Merge it into its base model first, with NeMo's "
        "llm.peft.merge_lora or PEFT's merge_and_unload, and give the result."
    )


def check_not_adapted(index: Index) -> None:
    """These would change what the weights compute, so no setting lets them be dropped."""
    if any(".adapter." in key for key in index.tensors):
        raise adapter_refusal(index.folder)
    if key := next((key for key in index.tensors if key.endswith("._pre_quant_scale")), None):
        raise Refusal(f"{index.folder} is already quantized and smoothed: it holds {key}. Give the original model.")


def mismatch_warning(finder: TensorFinder, legacy: bool) -> str | None:
    """Of keys that the model has no place for."""
    if not (unused := finder.unused()):
        return None
    folder = finder.index.folder
    if legacy:
        return f"{len(unused)} tensors in {folder} have no place in the model, and are left out: {', '.join(unused)}."
    advice = "--legacy_ckpt, or --set model.legacy_ckpt=true, leaves them out."
    if all("_quantizer." in key for key in unused):
        raise Refusal(f"{folder} is already quantized. Give the original model. To discard its scales: {advice}")
    raise Refusal(
        f"{folder} holds {len(unused)} tensors that the model has no place for, such as "
        f"{', '.join(unused[:_KEYS_SHOWN])}. {advice}"
    )
