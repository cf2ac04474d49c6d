"""Pipelines with their timing: how many micro-batches each can finish by a deadline."""

from collections.abc import Sequence
from typing import NamedTuple

from scheduling.core.search import budget
from scheduling.core.search.assembly import order_pipeline
from scheduling.core.search.carving import Taste
from scheduling.core.search.estimate import Line, stage_lines
from scheduling.core.search.layout import Costs, Pipeline, Shape, apportion, devices_of

SEARCH_EFFORT = 300  # operations


class Lane(NamedTuple):
    stages: Pipeline
    shape: Shape
    lines: list[Line]
    closing_s: float  # the longest of its stages'
    compute: float  # of its devices, in healthy ones
    taste: Taste | None  # that it was carved with

    def time_s(self, share: int) -> float:
        return max([fixed_s + share * each_s for fixed_s, each_s in self.lines])

    def capacity(self, deadline_s: float) -> float:
        return max(0.0, min([(deadline_s - fixed_s) / each_s for fixed_s, each_s in self.lines]))

    def last_stage_to_end(self, share: int) -> int:
        ends_s = [fixed_s + share * each_s for fixed_s, each_s in self.lines]
        return ends_s.index(max(ends_s))


class Timer:
    """Estimates pipelines. An exact timer confirms the promising ones by ordering them."""

    def __init__(self, costs: Costs, exact: bool) -> None:
        self._costs, self._exact = costs, exact
        self._makespans_s: dict[tuple[Shape, int], float] = {}

    def estimate(self, stages: Pipeline, share: int, taste: Taste | None = None) -> Lane | None:
        """None if a stage is out of memory."""
        self._costs.meter.spent_s += 2 * len(stages) * budget.ESTIMATE_ONE_STAGE_S
        loads, hops_s = shape = self._costs.shape(stages)
        if not all(load.room for load in loads):
            return None
        closing_s = max([load.closing_s for load in loads])
        compute = sum(map(self._costs.scenario.speeds.__getitem__, devices_of([stages])))
        lines = stage_lines(loads, hops_s, share)
        return Lane(stages, shape, lines, closing_s, compute, taste)

    def confirm(self, lane: Lane, share: int) -> Lane:
        """The lane with lines that are as true at this share as the timer can make them."""
        self._costs.meter.spent_s += len(lane.stages) * budget.ESTIMATE_ONE_STAGE_S
        lane = lane._replace(lines=stage_lines(*lane.shape, share))
        if not self._exact:
            return lane
        key = (lane.shape, share)
        if key not in self._makespans_s:
            self._makespans_s[key] = order_pipeline(self._costs, *key, SEARCH_EFFORT).makespan_s
        error_s = self._makespans_s[key] - lane.time_s(share)
        return lane._replace(lines=[(fixed_s + error_s, each_s) for fixed_s, each_s in lane.lines])

    def share_out(self, lanes: Sequence[Lane], guess_s: float) -> list[int]:
        """The shares of the batch that end soonest, given a guess at when that is."""
        total = self._costs.scenario.micro_batches
        while sum(start := [int(lane.capacity(guess_s)) for lane in lanes]) > total:
            guess_s *= min(0.99, total / sum(start))
        visits = (3 * len(lanes) + total - sum(start)) * len(lanes[0].stages)
        self._costs.meter.spent_s += visits * budget.READ_ONE_LINE_S
        return apportion(total, start, lambda index, share: lanes[index].time_s(share))
