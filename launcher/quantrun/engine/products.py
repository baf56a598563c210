"""Products of 16-bit matrices that are not rounded back to 16 bits."""

import torch


def on_tensor_cores(tensor: torch.Tensor) -> bool:
    """Whether tensor cores multiply this 16-bit tensor. For bfloat16 they came with compute capability 8."""
    if not tensor.is_cuda or tensor.dtype == torch.float32:
        return False
    return tensor.dtype == torch.float16 or torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def product_in_float32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if on_tensor_cores(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()
