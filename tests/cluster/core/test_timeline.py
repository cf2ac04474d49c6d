import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.core.timeline import build_graph, run_graph
from resihp_agent.plan import check_plan
from resihp_agent.schedules import uniform_plan

# Qi et al., "Zero Bubble Pipeline Parallelism", tables 5 and 9:
# stages, micro-batches, F, B, W and transfer in ms, then the bubble rates of 1F1B and ZB-H1.
ZERO_BUBBLE = [
    (8, 24, 18.522, 18.086, 9.337, 0.601, 0.2431, 0.1585),
    (8, 32, 18.513, 18.086, 9.331, 0.626, 0.1985, 0.1242),
    (8, 64, 18.546, 18.097, 9.321, 0.762, 0.1240, 0.0674),
    (8, 24, 29.718, 29.444, 19.927, 0.527, 0.2347, 0.1323),
    (8, 32, 29.802, 29.428, 19.530, 0.577, 0.1898, 0.1045),
    (8, 64, 29.935, 29.621, 19.388, 0.535, 0.1091, 0.0554),
    (16, 48, 11.347, 11.248, 8.132, 0.377, 0.2552, 0.1397),
    (16, 64, 11.307, 11.254, 8.101, 0.379, 0.2082, 0.1088),
    (16, 128, 11.325, 11.308, 8.109, 0.378, 0.1251, 0.0576),
    (32, 96, 10.419, 10.207, 7.715, 0.408, 0.2646, 0.1421),
    (32, 128, 10.408, 10.204, 7.703, 0.408, 0.2168, 0.1106),
    (32, 256, 10.402, 10.248, 7.698, 0.460, 0.1352, 0.0594),
]


def timed(plan, costs, transfer=0.0):
    graph = build_graph(plan)
    return run_graph(graph, np.array(costs)[graph.kind] + graph.fused * costs[2], transfer)


@pytest.mark.parametrize("row", ZERO_BUBBLE)
@pytest.mark.parametrize(("schedule", "column"), [("1f1b", 6), ("zb-h1", 7)])
def test_reproduces_the_zero_bubble_table(row, schedule, column):
    stages, batches, *costs, transfer = row[:6]
    timeline = timed(uniform_plan(1, [1] * stages, [batches], schedule), costs, transfer)
    assert 1 - batches * sum(costs) / timeline.makespan_s == pytest.approx(row[column], abs=6e-5)


@pytest.mark.parametrize(
    ("schedule", "chunks"), [("gpipe", 1), ("interleaved", 2), ("interleaved", 4)]
)
def test_idle_time_matches_the_closed_form(schedule, chunks):
    plan = uniform_plan(1, [1] * 4 * chunks, [16], schedule, chunks)
    timeline = timed(plan, np.array([1.0, 1.5, 0.5]) / chunks)
    assert timeline.makespan_s == pytest.approx(16 * 3 + 3 * 3 / chunks)


@given(
    st.sampled_from(["gpipe", "1f1b", "interleaved", "zb-h1"]),
    st.integers(1, 6),
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.integers(1, 3),
)
def test_every_schedule_runs_and_its_critical_path_spans_the_step(schedule, stages, shares, chunks):
    plan = uniform_plan(2, [1] * stages * chunks, shares, schedule, chunks)
    check_plan(plan, stages * chunks, sum(shares))
    timeline = timed(plan, [1.0, 1.3, 0.4])
    path = timeline.critical_path()
    busy_s = (timeline.finish_s - timeline.start_s)[path].sum()
    assert busy_s == pytest.approx(timeline.makespan_s)


def test_times_several_cases_at_once():
    graph = build_graph(uniform_plan(1, [1, 1, 1], [5, 3]))
    cases = np.random.default_rng(0).uniform(1, 2, (len(graph), 3))
    together = run_graph(graph, cases, 0.1).finish_s.max(axis=0)
    assert together.tolist() == [run_graph(graph, case, 0.1).makespan_s for case in cases.T]
