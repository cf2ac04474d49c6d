from scheduling.models.planning import JobPolicy, PlanRequest
from scheduling.models.proposals import Proposal

__all__ = ["JobPolicy", "PlanRequest", "Proposal"]
