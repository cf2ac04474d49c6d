import msgspec
from django.db import models
from django.utils import timezone

from resihp_agent.protocol.description import JobRecord


class Job(models.Model):
    name = models.TextField(unique=True)
    description = models.JSONField(default=dict)  # the latest job record
    attempt = models.IntegerField(default=0)  # the highest seen
    generation = models.IntegerField(default=0)  # of the plan that the job last confirmed
    steps = models.BigIntegerField(default=0)  # samples
    records = models.BigIntegerField(default=0)  # step records stored
    last_step = models.BigIntegerField(null=True)  # of the highest attempt
    created_at = models.DateTimeField(default=timezone.now)
    last_record_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)  # cleared when a later attempt starts

    @property
    def record(self) -> JobRecord:
        return msgspec.convert({**self.description, "job": self.name}, JobRecord)
