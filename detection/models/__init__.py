from detection.models.health import DetectorSnapshot, JobHealth
from detection.models.history import Rollup, StepSummary
from detection.models.incidents import Comment, IncidentRow

__all__ = ["Comment", "DetectorSnapshot", "IncidentRow", "JobHealth", "Rollup", "StepSummary"]
