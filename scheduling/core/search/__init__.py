"""Finds the best plan for a scenario."""

from typing import Literal

from resihp_agent.plan import Plan
from scheduling.core.scenario import Scenario
from scheduling.core.search.layout import Costs
from scheduling.core.search.paper import paper_plan

Policy = Literal["default", "paper"]


def best_plan(
    scenario: Scenario,
    budget_s: float | None = None,
    policy: Policy = "default",
    current: Plan | None = None,
) -> Plan:
    return paper_plan(Costs(scenario)).plan
