from django.db import models
from django.utils import timezone

from cluster.models.jobs import Job


class AuditEntry(models.Model):
    at = models.DateTimeField(default=timezone.now)
    actor = models.TextField()
    action = models.CharField(max_length=64)  # such as "proposal.approved"
    subject = models.CharField(max_length=64, blank=True, db_index=True)  # such as "proposal:7"
    job = models.ForeignKey(Job, models.SET_NULL, null=True, related_name="audit_entries")
    detail = models.TextField(blank=True)
