from django.urls import path
from rest_framework.routers import SimpleRouter

from cluster.api.jobs import JobViewSet
from cluster.api.records import RecordsView

router = SimpleRouter()
router.register("jobs", JobViewSet, "api-job")

urlpatterns = [path("records/", RecordsView.as_view()), *router.urls]
