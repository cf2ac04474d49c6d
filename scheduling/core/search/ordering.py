"""Puts each stage's F, B and W in order, by playing the step through within its memory.

A stage warms up for as long as its first gradient takes to come back, over a slow link too, and W
fills the gaps. Memory cannot deadlock it: what a stage holds waits only for later layers, and the
last stage can always finish a micro-batch.
"""

from collections import deque
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from scheduling.core.search.layout import Load

FORWARD, BACKWARD, WEIGHT = range(3)
WAIT = -1

Route = Sequence[int]  # the stages that a micro-batch visits, as positions in a list of loads
Delay = Callable[[int, int], float]


class Rule(NamedTuple):
    lead: float  # F goes before B until this many round trips' worth of micro-batches are in flight
    patience: float  # a stage waits for a gradient that is due within this share of a filler's time


RULES = (Rule(1.7, 0.6), Rule(1.4, 0.4), Rule(2.2, 0.6), Rule(3.0, 0.0))  # mostly best, first


class Ordering(NamedTuple):
    makespan_s: float
    orders: list[list[tuple[int, int]]]  # for each stage: kind and micro-batch


class _Worker:
    """A stage during the step. Its two queues hold arrival time, micro-batch and stop."""

    __slots__ = (
        *("load", "lead", "patience", "forwards", "backwards", "weights", "order"),
        *("room", "flight", "warm", "owes_forward", "free_s", "wake_s"),
    )

    def __init__(self, load: Load, lead: float, patience: float) -> None:
        self.load, self.lead, self.patience, self.room = load, lead, patience, load.room
        self.forwards: list[tuple[float, int, int]] = [(inf, 0, 0)]
        self.backwards: list[tuple[float, int, int]] = [(inf, 0, 0)]
        self.weights: deque[int] = deque()
        self.order: list[tuple[int, int]] = []
        self.flight, self.warm, self.owes_forward = 0, False, False
        self.free_s = self.wake_s = 0.0

    def choose(self, now_s: float) -> int:
        until_gradient_s = self.backwards[0][0] - now_s
        has_input = self.forwards[0][0] <= now_s
        if until_gradient_s <= 0:
            if has_input and self.owes_forward and self.flight < self.lead:
                return FORWARD if self.room else WEIGHT
            return BACKWARD
        if (
            has_input
            and self.room
            and (self.warm or until_gradient_s > self.patience * self.load[FORWARD])
        ):
            return FORWARD
        if self.weights and (until_gradient_s > self.patience * self.load[WEIGHT] or has_input):
            return WEIGHT
        return WAIT

    def next_arrival_s(self, now_s: float) -> float:
        input_s, gradient_s = self.forwards[0][0], self.backwards[0][0]
        return input_s if now_s < input_s < gradient_s else gradient_s


def order_operations(
    loads: Sequence[Load], routes: Sequence[Route], hop_s: Delay, rule: Rule
) -> Ordering:
    trips = _round_trips(loads, routes, hop_s)
    firsts = {route[0] for route in routes}  # nothing waits for their gradients
    workers = [
        _Worker(load, 1 + rule.lead * trips[stage], 0 if stage in firsts else rule.patience)
        for stage, load in enumerate(loads)
    ]
    for batch, route in enumerate(routes):
        heappush(workers[route[0]].forwards, (0.0, batch, 0))
    events = [(0.0, stage) for stage in range(len(loads))]

    def send(sender: int, batch: int, stop: int, kind: int, sent_s: float) -> None:
        stage = routes[batch][stop]
        worker = workers[stage]
        arrival_s = sent_s + hop_s(sender, stage)
        heappush(worker.forwards if kind == FORWARD else worker.backwards, (arrival_s, batch, stop))
        if worker.free_s < worker.wake_s > arrival_s:
            worker.wake_s = max(arrival_s, worker.free_s)
            heappush(events, (worker.wake_s, stage))

    while events and events[0][0] < inf:
        now_s, stage = heappop(events)
        worker = workers[stage]
        if now_s != worker.wake_s:
            continue
        kind = worker.choose(now_s)
        if kind == WAIT:
            worker.wake_s = worker.next_arrival_s(now_s)
            heappush(events, (worker.wake_s, stage))
            continue
        now_s = worker.free_s = worker.wake_s = now_s + worker.load[kind]
        heappush(events, (now_s, stage))
        if kind == FORWARD:
            _, batch, stop = heappop(worker.forwards)
            worker.room -= 1
            worker.flight += 1
            worker.owes_forward = False
            if stop + 1 < len(routes[batch]):
                send(stage, batch, stop + 1, FORWARD, now_s)
            else:
                heappush(worker.backwards, (now_s, batch, stop))
        elif kind == BACKWARD:
            _, batch, stop = heappop(worker.backwards)
            worker.weights.append(batch)
            worker.flight -= 1
            worker.warm = worker.owes_forward = True
            if stop:
                send(stage, batch, stop - 1, BACKWARD, now_s)
        else:
            batch = worker.weights.popleft()
            worker.room += 1
        worker.order.append((kind, batch))
    return Ordering(max(w.free_s for w in workers), [worker.order for worker in workers])


def _round_trips(loads: Sequence[Load], routes: Sequence[Route], hop_s: Delay) -> list[float]:
    """From each stage's F to its B, counted in the time that its route takes per micro-batch."""
    trips = [0.0] * len(loads)
    for route in dict.fromkeys(map(tuple, routes)):
        pace_s, trip_s = max(loads[stage].total_s for stage in route), 0.0
        for stage, later in zip(route[-2::-1], route[::-1], strict=False):
            trip_s += loads[later].forward_s + loads[later].backward_s + 2 * hop_s(stage, later)
            trips[stage] = max(trips[stage], trip_s / pace_s)
    return trips
