"""The audit log: who decided what."""

from cluster.models import AuditEntry, Job


def record(
    actor: str, action: str, *, job: Job | None = None, subject: str = "", detail: str = ""
) -> None:
    """Call it inside the transaction that makes the change."""
    AuditEntry.objects.create(actor=actor, action=action, job=job, subject=subject, detail=detail)
