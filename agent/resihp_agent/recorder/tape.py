"""A step as a list of the moments at which the rank turned from one activity to the next."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from resihp_agent.protocol.frames import Phase
from resihp_agent.protocol.records import MicroBatch

Activity = Literal[
    "data",
    "forward",
    "backward",
    "waiting",  # for another stage
    "exchange",
    "optimizer",
    "checkpoint",
    "evaluation",
    "gap",  # unexplained; what follows it suggests what it was
    "other",
]
PHASES: dict[Activity, Phase] = {
    "data": "data",
    "forward": "compute",
    "backward": "compute",
    "waiting": "communication",
    "exchange": "communication",
    "optimizer": "optimizer",
    "checkpoint": "checkpoint",
    "evaluation": "evaluation",
    "gap": "compute",
    "other": "compute",
}
_REPORTED = ("exchange", "optimizer", "checkpoint", "evaluation")

Workload = Callable[[], tuple[float, float]]  # tokens and the sum of squared lengths


@dataclass(slots=True, eq=False)
class Piece:
    """One micro-batch on one layer chunk."""

    workload: Workload | None = None
    chunk: int | None = None


Turn = tuple[Activity, Piece | None]


def summarize(turns: Sequence[Turn], durations_s: Sequence[float]) -> dict[str, Any]:
    """The fields of a step record. Each turn lasted until the next, the last until the end."""
    totals: dict[str, float] = defaultdict(float)
    batches: dict[Piece, MicroBatch] = {}
    gap_s = 0.0
    for (activity, piece), duration_s in zip(turns, durations_s, strict=True):
        if gap_s and activity != "gap":
            exchanging = activity == "optimizer" and batches
            totals["exchange" if exchanging else f"before {activity}"] += gap_s
            gap_s = 0.0
        if activity == "gap":
            gap_s += duration_s
        elif piece is None:
            totals[activity] += duration_s
        elif activity == "forward":
            batches[piece] = _micro_batch(piece, forward_s=duration_s)
        elif batch := batches.get(piece):
            batch.backward_s = (batch.backward_s or 0.0) + duration_s
    return {
        "step_s": max(sum(durations_s), 1e-9),
        "micro_batches": list(batches.values()),
        # A gap may hide a wait for other ranks, so it only stands in where no loader was timed.
        "data_wait_s": totals.get("data", totals.get("before forward")),
        **{f"{activity}_s": totals.get(activity) for activity in _REPORTED},
    }


def _micro_batch(piece: Piece, forward_s: float) -> MicroBatch:
    tokens, sum_squares = piece.workload() if piece.workload else (None, None)
    return MicroBatch(
        tokens=tokens, sum_squares=sum_squares, forward_s=forward_s, chunk=piece.chunk
    )
