"""From pipelines and their shares of the batch to a plan."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from math import inf
from operator import attrgetter
from typing import NamedTuple

from resihp_agent.plan import Group, Plan
from scheduling.core.cost import closing_s, hop_s
from scheduling.core.search.layout import Costs, Load, Pipeline, Stage
from scheduling.core.search.migration import choose_hosts
from scheduling.core.search.ordering import RULES, WEIGHT, Ordering, Rule, order_operations

HostChooser = Callable[[Sequence[float], Sequence[int]], list[int]]
MAKESPAN = attrgetter("makespan_s")


class Candidate(NamedTuple):
    step_s: float
    plan: Plan


def order_pipeline(
    loads: Sequence[Load], hops_s: Sequence[float], share: int, rule: Rule
) -> Ordering:
    routes = [list(range(len(loads)))] * share
    return order_operations(loads, routes, lambda a, b: hops_s[a if a < b else b], rule)


def assemble(costs: Costs, pipelines: Sequence[Pipeline], shares: Sequence[int]) -> Candidate:
    """Each micro-batch stays in its pipeline. A pipeline with no share is left out."""

    @cache
    def best_ordering(loads: tuple[Load, ...], hops_s: tuple[float, ...], share: int) -> Ordering:
        return min((order_pipeline(loads, hops_s, share, rule) for rule in RULES), key=MAKESPAN)

    groups: list[Group] = []
    makespan_s, first = 0.0, 0
    working = [(stages, share) for stages, share in zip(pipelines, shares, strict=True) if share]
    for replica, (stages, share) in enumerate(working):
        ordering = best_ordering(costs.loads(stages), costs.hops_s(stages), share)
        names = _names(costs, range(first, first + share))
        for place, (stage, order) in enumerate(zip(stages, ordering.orders, strict=True)):
            groups.append(_group(stage, order, names, replica, place))
        makespan_s, first = max(makespan_s, ordering.makespan_s), first + share
    return _candidate(costs, groups, makespan_s)


def assemble_migrating(
    costs: Costs,
    pipelines: Sequence[Pipeline],
    shares: Sequence[int],
    hosts_of: HostChooser = choose_hosts,
) -> Candidate:
    """Micro-batches may change pipeline at any layer where none has a stage running across.

    A pipeline may lack stages, as long as some pipeline has all of each section.
    """
    stages = [stage for pipeline in pipelines for stage in pipeline]
    labels = [(r, place) for r, pipeline in enumerate(pipelines) for place in range(len(pipeline))]
    loads = costs.loads(stages)
    routes: list[list[int]] = [[] for _ in range(sum(shares))]
    for first, end in sections(costs, pipelines):
        segments: list[list[int]] = [[] for _ in pipelines]
        for index, stage in enumerate(stages):
            if first <= stage.first < end:
                segments[labels[index][0]].append(index)
        paces_s = [
            max(loads[index].total_s for index in segment)
            if sum(stages[index].layer_count for index in segment) == end - first
            else inf
            for segment in segments
        ]
        for route, host in zip(routes, hosts_of(paces_s, shares), strict=True):
            route += segments[host]

    # The replicas take turns, so that a host meets its guests spread over the step.
    turns = [(place + 0.5) / share for share in shares for place in range(share)]
    batches = sorted(range(len(routes)), key=turns.__getitem__)

    @cache
    def delay_s(sender: int, receiver: int) -> float:
        return hop_s(costs.scenario, stages[sender].unit.devices, stages[receiver].unit.devices)

    in_turn = [routes[batch] for batch in batches]
    ordering = min((order_operations(loads, in_turn, delay_s, r) for r in RULES), key=MAKESPAN)
    names = _names(costs, batches)
    groups = [
        _group(stage, order, names, *label)
        for stage, order, label in zip(stages, ordering.orders, labels, strict=True)
        if order
    ]
    return _candidate(costs, groups, ordering.makespan_s)


def sections(costs: Costs, pipelines: Sequence[Pipeline]) -> list[tuple[int, int]]:
    """The layer ranges between the cuts that all pipelines share."""
    spans = {(stage.first, stage.end) for pipeline in pipelines for stage in pipeline}
    inside = {layer for first, end in spans for layer in range(first + 1, end)}
    cuts = [layer for layer in range(costs.layers + 1) if layer not in inside]
    return list(pairwise(cuts))


def _names(costs: Costs, batches: Sequence[int]) -> list[list[str]]:
    kinds = "FBW" if costs.scenario.split_backward else "FB"
    return [[f"{kind}{batch}" for batch in batches] for kind in kinds]


def _group(
    stage: Stage, order: list[tuple[int, int]], names: list[list[str]], replica: int, place: int
) -> Group:
    split = len(names) > WEIGHT
    texts = tuple([names[kind][batch] for kind, batch in order if split or kind != WEIGHT])
    return Group(stage.unit.devices, (stage.first, stage.end), texts, (), replica, place)


def _candidate(costs: Costs, groups: list[Group], makespan_s: float) -> Candidate:
    plan = Plan(tuple(groups))
    return Candidate(makespan_s + closing_s(costs.scenario, plan), plan)
