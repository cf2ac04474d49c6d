import msgspec
from django.db import models
from django.utils import timezone

from cluster.models import Job, Node
from detection.core.verdicts import Incident


class IncidentRow(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="incidents")
    key = models.TextField()
    kind = models.CharField(max_length=16)
    body = models.JSONField()  # the detector's Incident, evidence included
    nodes = models.ManyToManyField(Node, related_name="incidents")
    lost_gpu_hours = models.FloatField(default=0)
    opened_at = models.DateTimeField(default=timezone.now)
    closed_at = models.DateTimeField(null=True, db_index=True)
    acknowledged_at = models.DateTimeField(null=True)
    acknowledged_by = models.TextField(blank=True)
    false_alarm = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "key"], name="one_incident")]

    @property
    def incident(self) -> Incident:
        return msgspec.convert(self.body, Incident)


class Comment(models.Model):
    incident = models.ForeignKey(IncidentRow, models.CASCADE, related_name="comments")
    author = models.TextField()
    text = models.TextField()
    at = models.DateTimeField(default=timezone.now)
