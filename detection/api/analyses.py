import json

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from cluster.api.formats import validated
from cluster.api.permissions import IsViewer
from detection.uploads import analyze_upload


class AnalysisQuerySerializer(serializers.Serializer[None]):
    job = serializers.CharField(default="upload", help_text="A name, if the file gives none")


class AnalysesView(APIView):
    permission_classes = (IsViewer,)

    @extend_schema(
        parameters=[AnalysisQuerySerializer],
        request={"application/octet-stream": OpenApiTypes.BINARY},
        responses=OpenApiTypes.OBJECT,
    )
    def post(self, request: Request) -> Response:
        """What `resihp analyze --json` says of the trace or log in the body. Nothing is stored."""
        job = validated(AnalysisQuerySerializer, request.query_params)["job"]
        return Response(json.loads(analyze_upload(request._request, "json", job)))
