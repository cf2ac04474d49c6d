"""Finds how much work a micro-batch is: its tokens, and the sum of its squared sequence lengths.

A tensor is only copied here, without waiting for the device. The function that is returned does
the arithmetic later, off the training thread, when the step's events show that the copy is done.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from operator import mul
from typing import Any

from resihp_agent.recorder.tape import Workload

_OFFSETS = ("cu_seq_lens_q", "cu_seqlens_q", "cu_seqlens")
_POSITIONS = ("position_ids", "positions")


def of_lengths(lengths: Any) -> Workload:
    """From a sequence, array or tensor of sequence lengths."""
    if hasattr(lengths, "tolist"):
        kept = _copy(lengths) if _is_tensor(lengths) else lengths.copy()
        return lambda: _totals(kept.flatten().tolist())
    return partial(_totals, tuple(lengths))


def of_inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Workload | None:
    """From the arguments of a model's forward call, or from a dictionary that is its first."""
    if args and isinstance(args[0], Mapping):
        kwargs = {**args[0], **kwargs}
    offsets = getattr(kwargs.get("packed_seq_params"), "cu_seqlens_q", None)
    if offsets is not None or (offsets := _first_tensor(kwargs, _OFFSETS)) is not None:
        return _of_offsets(_copy(offsets))
    shape = _batch_shape(kwargs.get("input_ids", args[0] if args else None))
    positions = _first_tensor(kwargs, _POSITIONS)
    if positions is not None and positions.ndim <= 2:
        return _of_positions(_copy(positions), rows=shape[0] if shape else 1)
    mask = _first_tensor(kwargs, ("attention_mask",))
    if mask is not None and mask.ndim == 2:
        return _of_mask(_copy(mask))
    return None if shape is None else lambda: (shape[0] * shape[1], shape[0] * shape[1] ** 2)


def _of_offsets(offsets: Any) -> Workload:
    def workload() -> tuple[float, float]:
        ends = offsets.flatten().tolist()  # a padded list repeats its last entry, or ends in -1
        return _totals([end - start for start, end in pairwise(ends) if end > start])

    return workload


def _of_positions(positions: Any, rows: int) -> Workload:
    def workload() -> tuple[float, float]:
        copies = rows if positions.ndim == 1 or len(positions) == 1 else 1
        tokens = positions.numel()
        # Positions restart with each sequence, and the first n odd numbers add up to n squared.
        return copies * tokens, copies * (2 * max(0, int(positions.sum())) + tokens)

    return workload


def _of_mask(mask: Any) -> Workload:
    """Padding counts as tokens, because every layer but attention works on it."""
    return lambda: (mask.numel(), _totals(mask.count_nonzero(dim=1).tolist())[1])


def _totals(lengths: Sequence[int]) -> tuple[float, float]:
    return sum(lengths), sum(map(mul, lengths, lengths))


def _batch_shape(tokens: Any) -> tuple[int, int] | None:
    if _is_tensor(tokens) and tokens.ndim == 2 and not tokens.is_floating_point():
        rows, columns = tokens.shape
        return rows, columns
    return None


def _first_tensor(kwargs: Mapping[str, Any], names: Sequence[str]) -> Any:
    for name in names:
        if _is_tensor(value := kwargs.get(name)):
            return value
    return None


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "is_cuda")


def _copy(tensor: Any) -> Any:
    """From a GPU this goes to pinned memory, in the background."""
    return tensor.to("cpu", non_blocking=True, copy=True)
