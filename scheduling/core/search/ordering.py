"""Puts each stage's F, B and W in order, by playing the step through within its memory.

A stage never waits while it has work, so it warms up for as long as its first gradient takes to
come back, over a slow link too, and W fills the gaps. Memory cannot deadlock it: what a stage holds
waits only for later layers, and the last stage can always finish a micro-batch.
"""

from collections import deque
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf
from typing import Literal, NamedTuple

from scheduling.core.search.layout import Load

FORWARD, BACKWARD, WEIGHT = range(3)

# What goes first when both an F and a B are ready.
Rule = Literal["alternate", "forward", "backward"]
RULES: tuple[Rule, ...] = ("alternate", "forward", "backward")


class Ordering(NamedTuple):
    makespan_s: float
    orders: list[list[tuple[int, int]]]  # for each stage: kind and micro-batch


def order_operations(
    loads: Sequence[Load],
    routes: Sequence[Sequence[int]],
    hop_s: Callable[[int, int], float],
    rule: Rule,
) -> Ordering:
    """`routes` has the stages, as positions in `loads`, that each micro-batch visits."""
    forwards: list[list[tuple[float, int, int]]] = [[] for _ in loads]  # arrival, batch, stop
    backwards: list[list[tuple[float, int, int]]] = [[] for _ in loads]
    weights: list[deque[int]] = [deque() for _ in loads]
    orders: list[list[tuple[int, int]]] = [[] for _ in loads]
    room = [load.room for load in loads]
    free_s, wake_s = [0.0] * len(loads), [0.0] * len(loads)
    forward_next = [rule == "forward"] * len(loads)
    for batch, route in enumerate(routes):
        forwards[route[0]].append((0.0, batch, 0))
    events = [(0.0, stage) for stage in range(len(loads))]

    while events:
        now_s, stage = heappop(events)
        if now_s != wake_s[stage]:
            continue
        forward_at = forwards[stage][0][0] if forwards[stage] and room[stage] else inf
        backward_at = backwards[stage][0][0] if backwards[stage] else inf
        target = -1
        if forward_at <= now_s and (forward_next[stage] or backward_at > now_s):
            _, batch, stop = heappop(forwards[stage])
            kind, queues, route = FORWARD, forwards, routes[batch]
            room[stage] -= 1
            forward_next[stage] = rule == "forward"
            if stop + 1 < len(route):
                stop += 1
            else:
                queues = backwards
            target = route[stop]
        elif backward_at <= now_s:
            _, batch, stop = heappop(backwards[stage])
            kind, queues = BACKWARD, backwards
            weights[stage].append(batch)
            forward_next[stage] = rule != "backward"
            if stop:
                stop -= 1
                target = routes[batch][stop]
        elif weights[stage]:
            kind, batch = WEIGHT, weights[stage].popleft()
            room[stage] += 1
        else:
            wake_s[stage] = min(forward_at, backward_at)
            if wake_s[stage] < inf:
                heappush(events, (wake_s[stage], stage))
            continue
        orders[stage].append((kind, batch))
        now_s = free_s[stage] = wake_s[stage] = now_s + loads[stage][kind]
        heappush(events, (now_s, stage))
        if target >= 0:
            arrival_s = now_s + hop_s(stage, target) if target != stage else now_s
            heappush(queues[target], (arrival_s, batch, stop))
            if free_s[target] < wake_s[target] > arrival_s:
                wake_s[target] = max(arrival_s, free_s[target])
                heappush(events, (wake_s[target], target))
    return Ordering(max(free_s), orders)
