"""plotly.js, from the plotly package."""

from django.http import HttpRequest, HttpResponse
from django.utils.cache import patch_cache_control
from django.views.decorators.http import require_safe
from django.views.decorators.vary import vary_on_headers

from frontend import plotly_bundle

YEAR_S = 365 * 86_400


@require_safe
@vary_on_headers("Accept-Encoding")
def plotly_js(request: HttpRequest) -> HttpResponse:
    """Its address carries its version, so a browser fetches it once."""
    compress = "gzip" in request.headers.get("Accept-Encoding", "")
    response = HttpResponse(
        plotly_bundle.compressed() if compress else plotly_bundle.source(),
        content_type="text/javascript; charset=utf-8",
        headers={"Content-Encoding": "gzip"} if compress else None,
    )
    patch_cache_control(response, public=True, immutable=True, max_age=YEAR_S)
    return response
