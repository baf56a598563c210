"""Packing small codes into bytes, lowest bits first. Every format here is some arrangement of that.

compressed-tensors has such functions too, and the tests hold these to them. Its own work on 32-bit copies, and
would take several times as long as the rest of an export.
"""

from collections.abc import Callable

import torch

# Of one run of rows, so that its temporaries stay in the CPU's cache.
_RUN_ELEMENTS = 2**19


def _by_runs(values: torch.Tensor, width: int, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """uint8 [rows, width], from `convert` applied to one run of rows after another."""
    result = torch.empty(len(values), width, dtype=torch.uint8, device=values.device)
    rows = max(1, _RUN_ELEMENTS // max(1, width, values.shape[1]))
    for start in range(0, len(values), rows):
        result[start : start + rows] = convert(values[start : start + rows])
    return result


def _pairs(unsigned: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [rows, 2n] -> [rows, n], with the odd column above the even one."""
    wide = unsigned.flatten().view(torch.int16)
    return (wide >> (8 - bits)).bitwise_or_(wide).to(torch.uint8).view(len(unsigned), -1)


def _stream(unsigned: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        return unsigned
    paired = _pairs(unsigned, bits)
    if bits != 3:
        return _stream(paired, 2 * bits)
    # Four pairs of six bits fill three bytes.
    a, b, c, d = paired.unflatten(1, (-1, 4)).unbind(2)
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], dim=2).flatten(1)


def pack_offset(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """int8 [rows, columns] -> uint8 [rows, columns * bits / 8], holding code + 2^(bits - 1)."""
    offset = 2 ** (bits - 1)
    return _by_runs(codes, codes.shape[1] * bits // 8, lambda run: _stream(run.view(torch.uint8) + offset, bits))


def pack_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """As `pack_offset`, in int32 words. The last word of a row is filled up with zero bits."""
    columns = codes.shape[1]
    if columns % 32:
        codes = torch.nn.functional.pad(codes, (0, -columns % 32), value=-(2 ** (bits - 1)))
    return pack_offset(codes, bits).view(torch.int32)[:, : word_count(columns, bits)]


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_offset` at four bits."""

    def spread(run: torch.Tensor) -> torch.Tensor:
        wide = run.flatten().to(torch.int16)
        return (wide << 4).bitwise_or_(wide).bitwise_and_(0x0F0F).view(torch.uint8).sub_(8).view(len(run), -1)

    return _by_runs(packed, 2 * packed.shape[1], spread).view(torch.int8)


def pack_row_pairs(codes: torch.Tensor) -> torch.Tensor:
    """int8 [rows, columns] -> uint8 [rows / 2, columns]: two's-complement nibbles, the even row low."""
    columns = codes.shape[1]
    pairs = codes.view(torch.uint8).reshape(-1, 2 * columns)
    return _by_runs(pairs, columns, lambda run: (run[:, :columns] & 15).bitwise_or_(run[:, columns:] << 4))


def pack_fp4(values: torch.Tensor) -> torch.Tensor:
    """FP4 values held as E4M3 [rows, columns] -> uint8 [rows, columns / 2] of E2M1 codes, the even column low."""

    def convert(run: torch.Tensor) -> torch.Tensor:
        # For 0, 0.5, 1, 1.5, 2, 3, 4 and 6, these five bits are 0, 12, and 14 to 19.
        magnitude = (run >> 2).bitwise_and_(31)
        index = torch.minimum(magnitude.clamp(min=13).sub_(12), magnitude)
        return _pairs(index.bitwise_or_((run >> 4).bitwise_and_(8)), 4)

    return _by_runs(values.view(torch.uint8), values.shape[1] // 2, convert)
