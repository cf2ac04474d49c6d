import msgspec
from django.db import models

from cluster.models import Job
from detection.core.verdicts import Finding, Profile


class JobHealth(models.Model):
    """The detector's latest view of a job."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="health")
    sensitivity = models.CharField(max_length=16, default="normal")
    state = models.CharField(max_length=32, default="calibrating")
    state_reason = models.TextField(blank=True)
    samples = models.BigIntegerField(default=0)  # judged so far
    attempt = models.IntegerField(null=True)  # with `step`, the last one judged
    step = models.BigIntegerField(null=True)
    judged_at = models.DateTimeField(null=True)
    observed_s = models.FloatField(null=True)  # recent median
    throughput = models.FloatField(null=True)  # recent, as a share of the healthy launch layout's
    lost_gpu_hours = models.FloatField(default=0)
    findings_body = models.JSONField(default=list)
    profile_body = models.BinaryField(null=True)  # MessagePack; large, so defer it in lists

    @property
    def profile(self) -> Profile | None:
        if not self.profile_body:
            return None
        return msgspec.msgpack.decode(self.profile_body, type=Profile)

    @property
    def findings(self) -> list[Finding]:
        return msgspec.convert(self.findings_body, list[Finding])


class StepSummary(models.Model):
    """The verdict on one step, for charts and exports."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="summaries", db_index=False)
    sample = models.BigIntegerField()  # counts judged steps from 0, across attempts
    attempt = models.IntegerField()
    step = models.BigIntegerField()
    generation = models.IntegerField()
    at = models.DateTimeField()
    state = models.CharField(max_length=32)
    observed_s = models.FloatField()
    expected_s = models.FloatField(null=True)
    low_s = models.FloatField(null=True)
    high_s = models.FloatField(null=True)
    tokens = models.FloatField(null=True)
    load = models.FloatField(null=True)
    pause = models.CharField(max_length=16, blank=True)
    lost_gpu_hours = models.FloatField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "sample"], name="one_summary")]
        indexes = [models.Index(fields=["job", "at"])]
