from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import serializers, viewsets

from cluster.api.formats import validated
from cluster.models import Job


class JobSerializer(serializers.ModelSerializer[Job]):
    job = serializers.CharField(source="name")
    description = serializers.DictField(help_text="The latest job record")
    steps = serializers.IntegerField(help_text="Samples")
    records = serializers.IntegerField(help_text="Step records stored")

    class Meta:
        model = Job
        fields = (
            "id",
            "job",
            "description",
            "attempt",
            "generation",
            "steps",
            "records",
            "last_step",
            "created_at",
            "last_record_at",
            "ended_at",
        )


class JobFilterSerializer(serializers.Serializer[None]):
    job = serializers.CharField(required=False, trim_whitespace=False, help_text="An exact name")


@extend_schema_view(
    list=extend_schema(description="Jobs, newest first.", parameters=[JobFilterSerializer]),
    retrieve=extend_schema(description="One job."),
)
class JobViewSet(viewsets.ReadOnlyModelViewSet[Job]):
    serializer_class = JobSerializer

    def get_queryset(self) -> QuerySet[Job]:
        query = validated(JobFilterSerializer, self.request.query_params)
        jobs = Job.objects.order_by("-pk")
        return jobs.filter(name=name) if (name := query.get("job")) else jobs
