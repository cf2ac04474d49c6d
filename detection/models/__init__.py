from detection.models.health import JobHealth, StepSummary
from detection.models.incidents import Comment, IncidentRow

__all__ = ["Comment", "IncidentRow", "JobHealth", "StepSummary"]
