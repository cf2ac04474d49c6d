"""One step's timeline as lanes and bars, small enough to draw at any job size."""

import numpy as np
from msgspec import Struct

from cluster.core.timeline import KINDS, Timeline
from resihp_agent.plan import Plan

MAX_LANES = 32


class Bar(Struct):
    kind: str  # F, B or W
    micro_batch: int
    start_s: float
    finish_s: float
    critical: bool


class Lane(Struct):
    """One TP group."""

    ranks: list[int]
    replica: int | None
    stage: int | None
    bars: list[Bar]


class StepTimeline(Struct):
    makespan_s: float
    groups: int  # in the job, which may be more than are drawn
    lanes: list[Lane]


def draw_lanes(plan: Plan, timeline: Timeline) -> StepTimeline:
    """Every group of a small job. Of a large one, the replicas that the critical path visits."""
    graph, groups = timeline.graph, plan.groups
    critical = set(timeline.critical_path())
    on_path = {int(graph.group[operation]) for operation in critical}
    shown = list(range(len(groups)))
    if len(shown) > MAX_LANES:
        replicas = {groups[index].replica for index in on_path}
        near = [index for index in shown if groups[index].replica in replicas]
        shown = sorted(near, key=lambda index: index not in on_path)[:MAX_LANES]

    lanes = []
    for index in sorted(shown, key=lambda i: (groups[i].replica or 0, groups[i].layers)):
        bars = [
            Bar(
                KINDS[graph.kind[operation]],
                int(graph.micro_batch[operation]),
                float(timeline.start_s[operation]),
                float(timeline.finish_s[operation]),
                operation in critical,
            )
            for operation in np.flatnonzero(graph.group == index).tolist()
        ]
        group = groups[index]
        lanes.append(Lane(list(group.devices), group.replica, group.stage, bars))
    return StepTimeline(timeline.makespan_s, len(groups), lanes)
