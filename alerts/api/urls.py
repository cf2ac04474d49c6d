from rest_framework.routers import SimpleRouter

from alerts.api.channels import ChannelViewSet, DeliveryViewSet
from alerts.api.silences import SilenceViewSet

router = SimpleRouter()
router.register("channels", ChannelViewSet, "api-channel")
router.register("deliveries", DeliveryViewSet, "api-delivery")
router.register("silences", SilenceViewSet, "api-silence")

urlpatterns = router.urls
