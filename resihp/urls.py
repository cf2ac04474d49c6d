from importlib.util import find_spec

from django.urls import include, path

from resihp import monitoring


def _exists(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError:
        return False


APIS = [f"{app}.api.urls" for app in ("cluster", "detection", "scheduling", "alerts")]

urlpatterns = [
    path("healthz", monitoring.healthz),
    path("api/docs/", monitoring.healthz, name="api-docs"),
    *(path("api/v1/", include(api)) for api in APIS if _exists(api)),
    path("", include("frontend.urls")),
]
