from importlib.util import find_spec

from django.urls import include, path

from cluster.api.reference import SchemaView, reference_page
from resihp.health import healthz
from resihp.metrics import MetricsView


def _exists(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError:
        return False


APIS = [f"{app}.api.urls" for app in ("cluster", "detection", "scheduling", "alerts")]

urlpatterns = [
    path("healthz", healthz),
    path("metrics", MetricsView.as_view()),
    path("api/docs/", reference_page, name="api-docs"),
    path("api/v1/schema/", SchemaView.as_view(), name="api-schema"),
    *(path("api/v1/", include(api)) for api in APIS if _exists(api)),
    path("", include("frontend.urls")),
]
