"""Refusals as responses. Each has a `detail`."""

import logging
from typing import Any

from django.core.exceptions import RequestDataTooBig, TooManyFieldsSent
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.defaults import page_not_found
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response
from rest_framework.views import exception_handler

from cluster.errors import Refused, TooManyAttempts
from cluster.sockets.database import UNAVAILABLE, UNAVAILABLE_DETAIL
from resihp_agent.protocol.lines import RecordError

log = logging.getLogger(__name__)


def respond(error: Exception, context: dict[str, Any]) -> Response | None:
    if isinstance(error, RecordError):
        return Response({"line": error.line, "field": error.field, "detail": error.detail}, 400)
    if isinstance(error, TooManyAttempts):
        return Response({"detail": str(error)}, 429, headers={"Retry-After": str(error.retry_s)})
    if isinstance(error, Refused):
        return Response({"detail": str(error)}, error.status)
    if isinstance(error, ValidationError):
        return Response(_first_complaint(error.detail), 400)
    if isinstance(error, RequestDataTooBig | TooManyFieldsSent):
        return Response({"detail": "The request is too large."}, 413)
    if isinstance(error, (*UNAVAILABLE, OSError)):
        log.warning("Could not answer a request: %s", error)
        return Response({"detail": UNAVAILABLE_DETAIL}, 503, headers={"Retry-After": "1"})
    return exception_handler(error, context)


def _first_complaint(complaints: Any) -> dict[str, str | None]:
    path = []
    while isinstance(complaints, dict | list):
        entries = complaints.items() if isinstance(complaints, dict) else enumerate(complaints)
        key, complaints = next(entry for entry in entries if entry[1])
        if not isinstance(complaints, str) or isinstance(key, str):
            path.append(str(key))
    field = ".".join(part for part in path if part != "non_field_errors")
    return {"field": field or None, "detail": str(complaints)}


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if request.path.startswith("/api/v1/"):
        return JsonResponse({"detail": "There is no such route. See /api/docs/."}, status=404)
    return page_not_found(request, exception)
