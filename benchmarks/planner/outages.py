"""A year of real node outages (StepFun's InfiniteHBD trace), replayed on a simulated 70B job."""

import argparse
import json
from itertools import pairwise
from random import Random
from typing import Any

from benchmarks.planner.replay import HOUR_S, Speeds, Spell, mean_kept, play, switching_scenario
from benchmarks.planner.rivals import METHODS, Method, ours
from benchmarks.planner.scenarios import DEVICES_PER_NODE, PAPER_SHAPES
from benchmarks.reference import reference_dir
from benchmarks.tables import print_head, print_row

TRACE_NODES = 400  # the trace names only those that failed
DAY_S = 24 * HOUR_S
BUDGET_S = 0.5  # for each of our plans, to keep the replay short


def job_states(events: list[dict[str, Any]], nodes: int, random: Random) -> dict[float, Speeds]:
    """The devices' speeds from each moment on, for a job on nodes drawn from the traced cluster."""
    names = sorted({event["node_id"] for event in events})
    drawn = random.sample(range(TRACE_NODES), nodes)
    place_of = {names[node]: place for place, node in enumerate(drawn) if node < len(names)}
    open_faults, states = [0] * nodes, {}
    for event in sorted(events, key=lambda event: event["event_time"]):
        if (place := place_of.get(event["node_id"])) is not None:
            open_faults[place] += 1 if event["event_type"] == "fault_start" else -1
            speeds = (float(faults == 0) for faults in open_faults for _ in range(DEVICES_PER_NODE))
            states[event["event_time"] * DAY_S] = tuple(speeds)
    return states


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    random = Random(parser.parse_args().seed)
    events = json.loads((reference_dir() / "data" / "faults" / "fault_trace.json").read_bytes())
    healthy = switching_scenario(PAPER_SHAPES[-1])
    states = job_states(events, len(healthy.speeds) // DEVICES_PER_NODE, random)
    end_s = max(event["event_time"] for event in events) * DAY_S
    durations_s = [later - earlier for earlier, later in pairwise([0, *states, end_s])]
    compute = [Spell(0, 1), *(Spell(0, sum(state) / len(state)) for state in states.values())]
    print(f"{len(states)} events in {end_s / DAY_S:.0f} days")
    print(f"{mean_kept(compute, durations_s):.3f} of the compute is up on average")

    print_head(["Method", "Throughput kept", "Days stopped", "Hours lost to switching"])
    for name, method in (METHODS | {"Ours": Method(ours(BUDGET_S))}).items():
        if name.endswith("+"):
            continue  # these differ only where devices are slow
        spells = [Spell(0, 1), *play(healthy, method, states.values())]
        stopped_s = sum(s for spell, s in zip(spells, durations_s, strict=True) if not spell.kept)
        lost_s = sum(spell.lost_s for spell in spells if spell.kept)
        kept = mean_kept(spells, durations_s)
        print_row([name, kept, f"{stopped_s / DAY_S:.1f}", f"{lost_s / HOUR_S:.1f}"])


if __name__ == "__main__":
    main()
