"""/healthz: whether the service itself is working."""

from django.db import Error
from django.http import HttpRequest, JsonResponse
from django.utils import timezone
from django.views.decorators.http import require_safe

from cluster.pulses import WORKER_STALL, worker_idle_s


@require_safe
def healthz(request: HttpRequest) -> JsonResponse:
    try:
        idle_s = worker_idle_s(timezone.now())
    except Error:
        return _failing("The database is unavailable.")
    if idle_s is None:
        return _failing("No worker has run.")
    if idle_s > WORKER_STALL.total_seconds():
        return _failing(f"No worker has made progress for {idle_s:.0f} s.")
    return JsonResponse({"status": "ok"})


def _failing(detail: str) -> JsonResponse:
    return JsonResponse({"status": "failing", "detail": detail}, status=503)
