"""Reading stored steps."""

import msgspec

from cluster.core.step_table import StepTable, build_table
from cluster.errors import Missing
from cluster.models import Step, StepData
from resihp_agent.protocol.blocks import StepBlock

_DECODER = msgspec.msgpack.Decoder(list[StepBlock])


def load_table(step: Step) -> StepTable:
    payloads = StepData.objects.filter(step=step).values_list("payload", flat=True)
    blocks = [block for payload in payloads for block in _DECODER.decode(payload)]
    if not blocks:
        raise Missing(f"The records of step {step.step} are no longer kept.")
    return build_table(blocks)
