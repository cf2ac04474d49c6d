"""The local search: anneal a layout by tweaking or rebuilding a few pipelines at a time."""

from math import log
from random import Random
from typing import NamedTuple

from scheduling.core.search import budget
from scheduling.core.search.carving import Goal, Pool, Taste, carve, make_pool, pool_compute
from scheduling.core.search.lanes import Lane, Timer
from scheduling.core.search.layout import Costs, Pipeline, devices_of
from scheduling.core.search.state import Change, Layout, State, Surcharge
from scheduling.core.search.tweaks import TWEAKS, Site

HOPELESS = 0.96  # a rebuild stops at a pipeline that does less than this of its devices' part
MOST_IDLE_IN_VIEW = 96
CARVING_ATTEMPTS = 3


class Phase(NamedTuple):
    seconds: float
    rebuild_share: float  # of moves; the others are tweaks
    heat: float  # the loss, in micro-batches, that is typically taken at first
    exact: bool
    seed: int = 0


def improve(
    costs: Costs, start: list[Pipeline], phase: Phase, surcharge: Surcharge | None = None
) -> Layout:
    """The best layout met on the way, which is never worse than the start."""
    meter, random = costs.meter, Random(phase.seed)
    until_s = meter.spent_s + phase.seconds
    state = State(costs, Timer(costs, phase.exact), start, surcharge)
    while not meter.has_reached(until_s):
        heat = phase.heat * (until_s - meter.spent_s) / phase.seconds
        meter.spent_s += budget.START_ONE_MOVE_S
        move = _rebuild if random.random() < phase.rebuild_share else _tweak
        if change := move(state, random):
            state.consider(change, -heat * log(1 - random.random()))
    return state.best


def _pick(state: State, random: Random, count: int) -> list[int]:
    """Distinct lanes. The first tends to be one that narrowly misses a whole micro-batch."""
    picked = random.sample(range(len(state.lanes)), min(count + 1, len(state.lanes)))
    if len(picked) > count and state.capacities[picked[-1]] % 1 > state.capacities[picked[0]] % 1:
        picked[0] = picked[-1]
    return picked[:count]


def _idle_in_view(state: State, random: Random) -> list[int]:
    """All idle devices, or in a large job a run of them, so that nodes stay together."""
    idle, launch = sorted(state.idle), state.costs.scenario.launch
    state.costs.meter.spent_s += len(idle) * budget.READ_ONE_LINE_S
    most = max(MOST_IDLE_IN_VIEW, launch.tp * launch.pp)
    start = random.randrange(len(idle)) if len(idle) > most else 0
    return (idle[start:] + idle[:start])[:most]


def _tweak(state: State, random: Random) -> Change | None:
    picked = _pick(state, random, 2)
    lanes = [state.lanes[index] for index in picked]
    shares = [state.nearest_share(state.capacities[index]) for index in picked]
    place = random.randrange(len(lanes[0].stages))
    if random.random() < 0.5:
        place = lanes[0].last_stage_to_end(shares[0])
    pipelines = [lane.stages for lane in lanes]
    site = Site(state.costs, random, pipelines, shares, place, _idle_in_view(state, random))
    tweaked = random.choice(TWEAKS)(site) or []
    estimates = (
        state.timer.estimate(stages, share, lane.taste)
        for stages, share, lane in zip(tweaked, shares, lanes, strict=False)
    )
    fitting = [lane for lane in estimates if lane]
    return Change(picked[: len(tweaked)], fitting) if 0 < len(tweaked) == len(fitting) else None


def _rebuild(state: State, random: Random) -> Change | None:
    """Break up a few lanes, and carve about as many out of their devices and the idle ones."""
    scenario, picked = state.costs.scenario, _pick(state, random, random.choice((1, 2, 2, 2, 3)))
    devices = [*devices_of(state.lanes[i].stages for i in picked), *_idle_in_view(state, random)]
    pool = make_pool(state.costs, devices)
    slots = min(scenario.launch.dp, scenario.micro_batches) - len(state.lanes) + len(picked)
    count = min(slots, len(picked) + random.choice((-1, 0, 0, 0, 0, 0, 1, 1)))
    par = sum(state.capacities) / sum(lane.compute for lane in state.lanes)
    lanes = []
    for remaining in range(max(1, count), 0, -1):
        if carved := _carve_lane(state, random, pool, remaining):
            lane, pool = carved
            if remaining > 1 and lane.capacity(state.deadline_s) < HOPELESS * par * lane.compute:
                return None
            lanes.append(lane)
    return Change(picked, lanes) if lanes else None


def _carve_lane(
    state: State, random: Random, pool: Pool, remaining: int
) -> tuple[Lane, Pool] | None:
    """One of `remaining` lanes, often modelled on an existing one. The last takes the rest."""
    costs, index = state.costs, random.randrange(len(state.lanes))
    model = state.lanes[index]
    taste = model.taste
    if taste is None or random.random() < 0.5:
        taste = Taste.draw(random, costs.degrees)
    share = pool_compute(pool) * state.rate / remaining
    if remaining == 1:
        share *= random.uniform(0.98, 1.08)
    elif random.random() < 0.5:
        share = state.capacities[index] + random.choice((-1, 0, 0, 1))
    else:
        share *= random.uniform(0.6, 1.4)
    typical_speed = costs.layers / sum(s.layer_count / s.unit.speed for s in model.stages)
    goal = Goal(state.nearest_share(share), state.deadline_s, typical_speed, taste)
    for _ in range(CARVING_ATTEMPTS):
        stages, rest = carve(costs, pool, goal)
        reached = stages[-1].end / costs.layers if stages else 0
        if reached == 1:
            lane = state.timer.estimate(stages, state.nearest_share(goal.share), taste)
            return (lane, rest) if lane else None
        goal = goal._replace(share=max(1, goal.share * min(0.98, (1 + reached) / 2)))
    return None
