import msgspec
from django.db import models
from django.utils import timezone

from cluster.models.jobs import Job
from resihp_agent.plan import Plan


class CommandRow(models.Model):
    """The outbox. Until it is closed, a command goes to every connected node of its job."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="commands")
    body = models.JSONField()  # a protocol command, whose id is this row's
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField()
    delivered_at = models.DateTimeField(null=True)  # first sent to a node
    closed_at = models.DateTimeField(null=True, db_index=True)


class Report(models.Model):
    """A `result` or `probe` record: a job's answer to a command."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="reports")
    command = models.BigIntegerField(db_index=True)
    digest = models.CharField(max_length=64, unique=True)  # so that a repeat changes nothing
    body = models.JSONField()
    received_at = models.DateTimeField(default=timezone.now)


class AppliedPlan(models.Model):
    """A plan that the job confirmed."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="plans")
    generation = models.IntegerField()
    attempt = models.IntegerField()
    from_step = models.BigIntegerField(null=True)
    body = models.JSONField()
    applied_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "generation"], name="one_plan")]

    @property
    def plan(self) -> Plan:
        return msgspec.convert(self.body, Plan)
