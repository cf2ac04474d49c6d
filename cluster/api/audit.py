from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import generics, serializers

from cluster.api.formats import validated
from cluster.api.jobs import JobFilterSerializer
from cluster.models import AuditEntry


class AuditEntrySerializer(serializers.ModelSerializer[AuditEntry]):
    job = serializers.CharField(source="job.name", allow_null=True)

    class Meta:
        model = AuditEntry
        fields = ("id", "at", "actor", "action", "subject", "job", "detail")


class AuditFilterSerializer(JobFilterSerializer):
    actor = serializers.CharField(required=False)
    action = serializers.CharField(required=False, help_text="Such as proposal.approved")
    subject = serializers.CharField(required=False, help_text="Such as proposal:7")


@extend_schema(parameters=[AuditFilterSerializer])
class AuditView(generics.ListAPIView[AuditEntry]):
    """Who decided what, newest first."""

    serializer_class = AuditEntrySerializer

    def get_queryset(self) -> QuerySet[AuditEntry]:
        query = validated(AuditFilterSerializer, self.request.query_params)
        wanted = {"job__name" if field == "job" else field: value for field, value in query.items()}
        return AuditEntry.objects.filter(**wanted).select_related("job").order_by("-pk")
