"""The alerts' turn in the worker loop."""

from datetime import datetime, timedelta

from alerts import announcing, sending
from alerts.models import Delivery, Silence

LOG_KEPT_FOR = timedelta(days=90)


def advance(now: datetime) -> None:
    announcing.announce(now)
    sending.send_due(now)


def prune(now: datetime) -> None:
    """Drop the old part of the delivery log, and silences that ended long ago."""
    Delivery.objects.filter(created_at__lt=now - LOG_KEPT_FOR, due_at=None).delete()
    Silence.objects.filter(ends_at__lt=now - LOG_KEPT_FOR).delete()
