"""One rank's slice of some consecutive decoder layers, and the head that follows the last of them."""

import copy
from typing import Any

import torch
from torch import nn

from quantrun.distributed import megatron
from quantrun.distributed.collectives import Mesh
from quantrun.forward.build import empty_decoder, load_final_norm
from quantrun.forward.embedding import BatchPositions
from quantrun.forward.experts import routed_rows_on, with_local_experts
from quantrun.models.families import LinearGroup
from quantrun.models.weights import WeightReader
from quantrun.process.activity import Activity


def holds(group: LinearGroup, mesh: Mesh) -> bool:
    """Whether this TP rank has any of the group's weights. Experts are dealt out whole."""
    return group.expert is None or group.expert % mesh.layout.tp == mesh.position.tp_rank


class _Elsewhere(nn.Module):
    """Holds the place of an earlier layer, since a layer's index decides its attention mask."""

    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return hidden


class Stage:
    """Loads and runs this rank's slice of a window's layers, inside transformers' decoder.

    The decoder keeps its code for masks and positions, and loses its embedding, final norm and head.
    """

    def __init__(self, reader: WeightReader, mesh: Mesh, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.megatron_config = megatron.transformer_config(mesh.layout, dtype)
        self.layers: dict[int, nn.Module] = {}
        self._reader, self._mesh = reader, mesh
        self._architecture = reader.source.architecture
        self._family = self._architecture.family
        self._build()

    def load(self, layers: range, activity: Activity) -> None:
        """Load `layers`, each of which can be loaded only once. A stop leaves the rest out."""
        for index in layers:
            if activity.stop.is_set():
                break
            activity.begin(f"loading layer {index}", "Lower engine.window, or raise --tp")
            self.layers[index] = self._load_layer(index)
            self.layers[index].register_forward_pre_hook(
                lambda module, arguments, index=index: activity.refine(f"running layer {index}")
            )
        self._connect(layers.start)

    def replace(self, layer: int, parameter: str, whole: torch.Tensor) -> None:
        """Overwrite a loaded parameter with this TP rank's slice of `whole`, if it has one."""
        group = self._family.group_of(parameter.rpartition(".")[0])
        if group is None or holds(group, self._mesh):
            self.layers[layer].get_parameter(parameter).copy_(whole[self._local_slice(parameter)])

    def unload(self) -> None:
        self._decoder.set_submodule(self._family.parts.layers, nn.ModuleList())
        self.layers = {}

    def forward(self, hidden: torch.Tensor, batch_positions: BatchPositions) -> torch.Tensor:
        """Run the loaded layers on [samples, positions, hidden].

        Padding is on the right, where causal attention hides it.
        """
        if not self.layers:
            return hidden
        arguments = batch_positions.arguments(self._decoder.config, hidden)
        output: torch.Tensor = self._decoder(inputs_embeds=hidden, use_cache=False, **arguments)[0]
        return output

    def _build(self) -> None:
        self._decoder = empty_decoder(self._reader, self._mesh.device, self.dtype)
        self._empty_layers = dict(enumerate(self._decoder.get_submodule(self._family.parts.layers)))
        self._decoder.set_submodule(self._family.parts.final_norm, nn.Identity())
        self.unload()

    def _connect(self, first: int) -> None:
        """Put the loaded layers into the decoder, after placeholders for the layers before `first`."""
        parts = self._family.parts
        self._decoder.set_submodule(parts.layers, nn.ModuleList([*[_Elsewhere()] * first, *self.layers.values()]))
        # The decoder adds learned positions to its input, but the input of any layer after the first has them already.
        if parts.positions and first:
            self._decoder.get_submodule(parts.positions).weight.zero_()

    def _load_layer(self, index: int) -> nn.Module:
        layer: nn.Module = self._empty_layers.pop(index)
        if index in self._architecture.expert_layers:
            local_experts = range(self._mesh.position.tp_rank, self._architecture.experts, self._mesh.layout.tp)
            routed_rows = routed_rows_on(self._mesh.device, self.dtype)
            with_local_experts(layer, self._architecture, local_experts, self._mesh.tp_all_reduce, routed_rows)
        for group in self._architecture.groups_of(index):
            for path in group.linears if group.expert is None else ():
                layer.set_submodule(path, self._load_linear(index, path, group, layer.get_submodule(path)))
        replicated = {
            name: self._read(self._family.module_name(index, name))
            for name, parameter in layer.named_parameters()
            if parameter.is_meta
        }
        layer.load_state_dict(replicated, strict=False, assign=True)
        tp, architecture = self._mesh.layout.tp, self._architecture
        attention: Any = layer.get_submodule(self._family.attention)
        # Attention code takes its number of heads from one or another of these.
        heads, kv_heads = architecture.heads // tp, max(1, architecture.kv_heads // tp)
        attention.num_key_value_heads, attention.num_key_value_groups = kv_heads, heads // kv_heads
        attention.split_size = heads * architecture.head_dim
        attention.config = copy.copy(attention.config)
        attention.config.num_attention_heads = heads
        return layer.requires_grad_(False)

    def _load_linear(self, index: int, path: str, group: LinearGroup, empty: nn.Module) -> nn.Module:
        def read(parameter: str) -> torch.Tensor:
            return self._read(self._family.module_name(index, parameter), self._local_slice(parameter))

        bias = read(f"{path}.bias") if empty.bias is not None else None
        return megatron.parallel_linear(group.split, read(f"{path}.weight"), bias, self.megatron_config)

    def _local_slice(self, parameter: str) -> tuple[slice, ...]:
        """Return the index of this TP rank's slice of a parameter, or () for one that is not split."""
        path, _, kind = parameter.rpartition(".")
        if (group := self._family.group_of(path)) is None or group.expert is not None:
            return ()
        spans = self._architecture.rank_slice(path, self._mesh.layout.tp, self._mesh.position.tp_rank)
        return tuple(slice(span.start, span.stop) for span in spans[: 2 if kind == "weight" else 1])

    def _read(self, name: str, part: tuple[slice, ...] = ()) -> torch.Tensor:
        return self._reader.read(name, part, self._mesh.device).to(self.dtype)


class Head:
    """Computes logits from the last layer's output: the final norm, the output linear and any soft cap."""

    def __init__(self, reader: WeightReader, device: torch.device, dtype: torch.dtype) -> None:
        decoder = empty_decoder(reader, device, dtype)
        self._norm = load_final_norm(decoder, reader, device, dtype)
        self._cap = getattr(decoder.config, "final_logit_softcapping", None)
        shape, filled = reader.source.tensors[reader.source.head_tensor].shape, 0
        # A CPU multiplies in float32, and would otherwise widen this for every sample.
        self._weight = torch.empty(shape, dtype=torch.float32 if device.type == "cpu" else dtype, device=device)
        for rows in reader.head_chunks():
            self._weight[filled : filled + len(rows)] = rows
            filled += len(rows)

    def __call__(self, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Map [positions, width] to [positions, vocabulary], for some of one sample's positions."""
        logits = torch.nn.functional.linear(self._norm(hidden).to(self._weight.dtype), self._weight).to(hidden.dtype)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits
