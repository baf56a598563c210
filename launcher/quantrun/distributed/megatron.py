"""All that quantrun touches of megatron-core, and what it takes to run that on CPU."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from quantrun.distributed.layout import Layout
from quantrun.process.activity import waiting_for_ranks
from quantrun.process.compute import product_in_float32


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence Megatron's warnings of the fused kernels that it lacks and of its defaults. None of them is used here."""
    extension_log = logging.getLogger("torch.utils.cpp_extension")
    with warnings.catch_warnings(action="ignore"), mock.patch.object(extension_log, "disabled", True):
        yield


with _quietly():
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig

__all__ = ["parallel_state"]

Batch = TypeVar("Batch")


def forget_groups() -> list[Any]:
    """Reset Megatron's state, and return the process groups that it made, for the caller to destroy.

    Before 0.21 Megatron leaves them open, each with its threads.
    """
    made = list(filter(None, parallel_state._global_process_group_list or []))
    parallel_state._global_process_group_list = None
    parallel_state.destroy_model_parallel()
    return made


def _blank(state: Any) -> Any:
    """Return the value that one of Megatron's globals has before any group is made.

    0.21 keeps some groups in dictionaries, and a list of callbacks for each stage.
    """
    return {key: [] for key, value in state.items() if isinstance(value, list)} if isinstance(state, dict) else None


@contextmanager
def callers_groups_set_aside() -> Iterator[None]:
    """Hide any groups that Megatron already has for the length of the block, and then restore them.

    Megatron has room for one set of groups, and a program that calls `ptq` may have made its own.
    """
    names = [name for name in vars(parallel_state) if name.startswith("_") and name.isupper()]
    blanked = [*names, "_global_process_group_list"] if parallel_state.is_initialized() else []
    theirs = {name: getattr(parallel_state, name) for name in blanked}
    vars(parallel_state).update({name: _blank(state) for name, state in theirs.items()})
    try:
        yield
    finally:
        vars(parallel_state).update(theirs)


class _CudaMeansCpu(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs and kwargs.get("device") == "cuda":
            kwargs = {**kwargs, "device": self._device}
        return func(*args, **(kwargs or {}))


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Redirect Megatron's use of CUDA to `device` within the block, if that is the CPU. Megatron hard-codes CUDA."""
    with ExitStack() as patches:
        if device.type == "cpu":
            patches.enter_context(
                mock.patch.multiple(
                    torch.cuda,
                    current_device=lambda: str(device),
                    synchronize=lambda *_: None,
                    is_current_stream_capturing=lambda: False,
                )
            )
            patches.enter_context(_CudaMeansCpu(device))
        yield


@_quietly()
def transformer_config(layout: Layout, dtype: torch.dtype) -> Any:
    """Return the config that Megatron's parallel linears and its pipeline schedule take."""
    return TransformerConfig(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        # The linears and the schedule never read the model's shape, but it must pass Megatron's checks.
        num_layers=layout.pp,
        num_attention_heads=layout.tp,
        hidden_size=layout.tp,
        # Stages exchange each batch's shape. Megatron allows that only with this dispatcher named.
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        batch_p2p_sync=False,
        use_cpu_initialization=True,
        perform_initialization=False,
        gradient_accumulation_fusion=False,
    )


class _RowLinear(RowParallelLinear):  # type: ignore[misc]
    """Marks the all-reduce in its forward pass as a wait."""

    forward = waiting_for_ranks()(RowParallelLinear.forward)


def parallel_linear(split: str, weight: torch.Tensor, bias: torch.Tensor | None, config: Any) -> torch.nn.Module:
    """Return Megatron's linear around this TP rank's slice, to be called like the `nn.Linear` that it replaces."""
    outputs, inputs = weight.shape
    tp = config.tensor_model_parallel_size
    shared = {"config": config, "init_method": None, "bias": bias is not None}
    shared["tp_group"] = parallel_state.get_tensor_model_parallel_group()
    linear: torch.nn.Module
    with torch.device("meta"):
        if split == "column":
            linear = ColumnParallelLinear(inputs, outputs * tp, gather_output=False, skip_bias_add=False, **shared)
        else:
            linear = _RowLinear(inputs * tp, outputs, input_is_parallel=True, skip_bias_add=True, **shared)
            if tp > 1:
                linear.__dict__["_forward_impl"] = _partial_sum
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = torch.nn.Parameter(bias, requires_grad=False)
    linear.register_forward_hook(_plain_output)
    return linear


@waiting_for_ranks(False)
def _partial_sum(input: torch.Tensor, weight: torch.Tensor, **_: Any) -> torch.Tensor:
    """Compute this TP rank's term of a row-parallel product, in float32.

    A single rank rounds the product to 16 bits once. TP ranks that each rounded their term would get another result.
    """
    return product_in_float32(input.flatten(0, -2), weight.T).view(*input.shape[:-1], -1)


def _plain_output(linear: Any, arguments: object, returned: tuple[torch.Tensor, torch.Tensor | None]) -> torch.Tensor:
    """Turn Megatron's pair of output and pending bias into one tensor, in the weight's dtype."""
    output, pending_bias = returned[0].to(linear.weight.dtype), returned[1]
    return output if pending_bias is None else output + pending_bias


class Scheduled(torch.nn.Module):
    """Stands in for the model that Megatron's schedule expects, and holds what the previous stage sent."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.model_type = ModelType.encoder_or_decoder
        self.received: torch.Tensor | None = None

    def set_input_tensor(self, tensors: list[torch.Tensor | None]) -> None:
        self.received = tensors[0]


@_quietly()
@waiting_for_ranks()
def run_schedule(
    config: Any,
    batches: Iterable[Batch],
    count: int,
    forward: Callable[[Batch, torch.Tensor | None], torch.Tensor],
) -> None:
    """Pass `count` batches through the pipeline. `forward` gets None on the first stage."""
    if count == 0:  # Without a pipeline, the schedule runs one batch whatever it is told.
        return

    @waiting_for_ranks(False)
    def step(iterator: Iterator[Batch], model: Scheduled) -> tuple[torch.Tensor, Callable[..., None]]:
        # The schedule keeps what this function returns on the last stage, so give it nothing.
        return forward(next(iterator), model.received), lambda output, non_loss_data: None

    get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=iter(batches),
        model=Scheduled(config),
        num_microbatches=count,
        # Unused, since shapes travel with the batches.
        seq_length=1,
        micro_batch_size=1,
        forward_only=True,
        collect_non_loss_data=True,
    )
