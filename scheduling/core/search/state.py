"""Where the local search stands, and whether a change is worth taking.

The deadline is always just under the best step time so far. A change is good when the pipelines can
then finish more micro-batches by it, or as many with fewer devices. That rewards progress on every
pipeline, where the step time itself would move only with the slowest.
"""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from scheduling.core.search import budget
from scheduling.core.search.lanes import Lane, Timer
from scheduling.core.search.layout import Costs, Pipeline, devices_of

DEADLINE_STEP = 0.002
IDLE_WORTH = 0.6  # of a device's compute, while no pipeline uses it

Surcharge = Callable[
    [Pipeline], float
]  # by what share a pipeline must be faster to be worth having


class Layout(NamedTuple):
    score_s: float  # the step time, with the surcharge
    pipelines: list[Pipeline]
    shares: list[int]


class Change(NamedTuple):
    replaced: list[int]  # positions of lanes
    lanes: list[Lane]


class State:
    def __init__(
        self, costs: Costs, timer: Timer, start: list[Pipeline], surcharge: Surcharge | None
    ) -> None:
        self.costs, self.timer, self._surcharge = costs, timer, surcharge or (lambda _: 0.0)
        self._total, speeds = costs.scenario.micro_batches, costs.scenario.speeds
        share = max(1, self._total // len(start))
        self.lanes = [lane for stages in start if (lane := timer.estimate(stages, share))]
        self.idle = {d for d, speed in enumerate(speeds) if speed} - set(devices_of(start))
        self.rate = self._total / sum(speeds)  # micro-batches that a healthy device accounts for
        self.best = Layout(inf, [], [])
        self._target_s = inf  # for the whole step
        self.deadline_s = inf  # for its operations: the target less the closing time
        self.capacities: list[float] = []
        self._record(min(lane.time_s(share) for lane in self.lanes))

    def nearest_share(self, capacity: float) -> int:
        return min(max(1, round(capacity)), self._total)

    def consider(self, change: Change, tolerance: float) -> None:
        """Take the change unless it loses more than `tolerance` micro-batches."""
        old, lanes = [self.lanes[index] for index in change.replaced], list(change.lanes)
        kept = [lane for index, lane in enumerate(self.lanes) if index not in change.replaced]
        visits = 4 * sum(len(lane.stages) for lane in old + lanes) + len(kept)
        self.costs.meter.spent_s += visits * budget.READ_ONE_LINE_S
        deadline_s = self._target_s - _closing_s(kept + lanes)
        needed = sum(self._worth(lane, self.deadline_s) for lane in old) - tolerance
        if deadline_s != self.deadline_s:
            needed += sum(
                self._worth(k, self.deadline_s) - self._worth(k, deadline_s) for k in kept
            )
            self.costs.meter.spent_s += len(kept) * budget.CARVE_ONE_STAGE_S
        worths = [self._worth(lane, deadline_s) for lane in lanes]
        for index, lane in enumerate(lanes):
            if sum(worths) < needed:
                return
            lanes[index] = self.timer.confirm(lane, self.nearest_share(lane.capacity(deadline_s)))
            worths[index] = self._worth(lanes[index], deadline_s)
        if sum(worths) >= needed:
            self._apply(Change(change.replaced, lanes))

    def _worth(self, lane: Lane, deadline_s: float) -> float:
        """Only whole micro-batches count in the end, so a fraction counts as it nears one."""
        whole, part = divmod(lane.capacity(deadline_s), 1)
        worth = (whole + part**2) / (1 + self._surcharge(lane.stages))
        return worth - IDLE_WORTH * self.rate * lane.compute

    def _apply(self, change: Change) -> None:
        self.costs.meter.spent_s += budget.START_ONE_MOVE_S
        for index in sorted(change.replaced, reverse=True):
            self.idle.update(devices_of([self.lanes.pop(index).stages]))
            del self.capacities[index]
        self.idle.difference_update(devices_of(lane.stages for lane in change.lanes))
        self.lanes += change.lanes
        self.capacities += [lane.capacity(self.deadline_s) for lane in change.lanes]
        if self._target_s - _closing_s(self.lanes) != self.deadline_s:
            self._reset_deadline()
        if sum(map(int, self.capacities)) >= self._total:
            self._record(self.deadline_s)

    def _record(self, guess_s: float) -> None:
        """Share the batch out, keep the layout if it is the best, and lower the target."""
        for _ in range(2):  # lines hold only near the share that they were drawn for
            shares = self.timer.share_out(self.lanes, guess_s)
            pairs = zip(self.lanes, shares, strict=True)
            self.lanes = [self.timer.confirm(lane, max(1, share)) for lane, share in pairs]
            working = [lane for lane, share in zip(self.lanes, shares, strict=True) if share]
            guess_s = max(map(Lane.time_s, working, filter(None, shares)))
            step_s = guess_s + _closing_s(working)
            surcharge = sum(self._surcharge(lane.stages) for lane in working) / len(working)
            if (score_s := step_s * (1 + surcharge)) < self.best.score_s:
                self.best = Layout(score_s, [lane.stages for lane in self.lanes], shares)
            self._target_s = min(self._target_s, step_s * (1 - DEADLINE_STEP))
        self._reset_deadline()

    def _reset_deadline(self) -> None:
        self.deadline_s = self._target_s - _closing_s(self.lanes)
        self.capacities = [lane.capacity(self.deadline_s) for lane in self.lanes]


def _closing_s(lanes: list[Lane]) -> float:
    """Gradient exchange waits for every pipeline, so the longest closing time delays them all."""
    return max([lane.closing_s for lane in lanes])
