from cluster.models.access import Account, Role, Token
from cluster.models.audit import AuditEntry
from cluster.models.commands import AppliedPlan, CommandRow, Report
from cluster.models.jobs import Job
from cluster.models.nodes import Node, Presence
from cluster.models.steps import Step, StepData

__all__ = [
    "Account",
    "AppliedPlan",
    "AuditEntry",
    "CommandRow",
    "Job",
    "Node",
    "Presence",
    "Report",
    "Role",
    "Step",
    "StepData",
    "Token",
]
