"""Whatever is in a plan, it is refused with a reason or it can be run to its end."""

import copy

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from resihp_agent.plan import Plan, PlanError, check_plan, dependency_order

GROUPS = [
    {"devices": [0, 1], "layers": [0, 2], "order": ["F0", "F1", "B0", "W0", "B1", "W1"]},
    {"devices": [2], "layers": [2, 4], "order": ["F0", "B0", "F1", "B1"]},
]
NUMBERS = st.lists(st.integers(-1, 5) | st.integers(), max_size=3)
OPERATIONS = st.from_regex(r"[FBW][0-2](\.[0-2])?", fullmatch=True) | st.text(max_size=4)
VALUES = {
    "devices": NUMBERS,
    "layers": NUMBERS,
    "later_chunks": st.lists(NUMBERS, max_size=2),
    "order": st.lists(OPERATIONS, max_size=6) | st.permutations(GROUPS[1]["order"]),
}


@settings(max_examples=400)
@given(st.data())
def test_a_damaged_plan_is_refused_or_runs_every_operation(data):
    groups = copy.deepcopy(
        data.draw(st.just(GROUPS) | st.lists(st.sampled_from(GROUPS), max_size=3))
    )
    for group in groups:
        for field in data.draw(st.lists(st.sampled_from(sorted(VALUES)), max_size=1)):
            group[field] = data.draw(VALUES[field])
    try:
        plan = msgspec.convert({"groups": groups}, Plan)
        check_plan(plan, layers=4, micro_batches=2)
    except (msgspec.ValidationError, PlanError) as error:
        assert str(error)
        return
    tasks = dependency_order(plan)
    assert len(tasks) == sum(len(group.order) for group in plan.groups)
    assert all(task.source < position for position, task in enumerate(tasks))
