"""Reading stored steps."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from cluster.core.step_table import StepTable, build_table
from cluster.errors import Missing
from cluster.models import Step, StepData
from resihp_agent.protocol.blocks import StepBlock

_DECODER = msgspec.msgpack.Decoder(list[StepBlock])


def load_parts(step_ids: Iterable[int]) -> dict[int, list[bytes]]:
    """Each step's parts in the order that they were stored."""
    parts = defaultdict(list)
    rows = StepData.objects.filter(step__in=list(step_ids)).order_by("pk")
    for step_id, payload in rows.values_list("step", "payload"):
        parts[step_id].append(bytes(payload))
    return parts


def join_parts(parts: list[bytes]) -> StepTable:
    return build_table([block for part in parts for block in _DECODER.decode(part)])


def load_table(step: Step) -> StepTable:
    parts = load_parts([step.pk]).get(step.pk)
    if not parts:
        raise Missing(f"The records of step {step.step} are no longer kept.")
    return join_parts(parts)
