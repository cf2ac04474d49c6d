from alerts.models.outbox import Announcement, Delivery
from alerts.models.routing import Channel, Silence

__all__ = ["Announcement", "Channel", "Delivery", "Silence"]
