"""The outbox: what is due on a channel, and what a try makes of it."""

from datetime import datetime, timedelta

import msgspec
from django.db import transaction
from django.db.models import Exists, F, OuterRef, QuerySet

from alerts.core.message import Message
from alerts.core.notifiers import NOTIFIERS
from alerts.core.notifiers.base import Outcome
from alerts.core.text import fit
from alerts.models import Channel, Delivery
from cluster import changes

MAX_BACKOFF_S = 300.0
# A failure also holds the channel's other messages, but one bad message must not do so for long.
MAX_HOLD_S = 10.0
GIVE_UP_AFTER = timedelta(hours=24)
REPEAT_RESOLUTION_FOR = timedelta(minutes=5)
# Jobs that share a rack notice its loss up to a heartbeat apart.
GROUP_WAIT = timedelta(seconds=3)
MAX_GROUP = 500
SLOW_NODE_GROUPS = 3  # so many slow TP groups on one node are told as a slow node


def new_delivery(channel: Channel, message: Message, due_at: datetime | None) -> Delivery:
    if due_at and _joinable_kind(channel, message) == "lost_node":
        due_at += GROUP_WAIT
    return Delivery(
        channel=channel,
        event=message.event,
        subject=message.subject,
        title=message.title,
        body=msgspec.to_builtins(message),
        due_at=due_at,
    )


def due(now: datetime) -> QuerySet[Delivery]:
    return _unblocked().filter(due_at__lte=now)


def next_batch(channel: Channel, now: datetime) -> list[Delivery]:
    """The oldest delivery that is due, repeats last, and those that share a message with it."""
    first = (
        due(now).filter(channel=channel).order_by(F("sent_at").asc(nulls_first=True), "pk").first()
    )
    if first is None or not (kind := _joinable_kind(channel, first.message)):
        return [first] if first else []
    alike = _unblocked().filter(channel=channel, event=first.event, body__data__kind=kind)
    batch = list(alike.order_by("pk")[:MAX_GROUP])
    if kind == "lost_node":
        return batch
    together = [each for each in batch if _place(each.message) == _place(first.message)]
    return together if len(together) >= SLOW_NODE_GROUPS else [first]


def _unblocked() -> QuerySet[Delivery]:
    """A message waits for the earlier ones on its subject, so a resolution never comes first."""
    earlier = Delivery.objects.filter(
        channel=OuterRef("channel"),
        subject=OuterRef("subject"),
        pk__lt=OuterRef("pk"),
        state=Delivery.State.PENDING,
    )
    return Delivery.objects.filter(~Exists(earlier), due_at__isnull=False)


def _joinable_kind(channel: Channel, message: Message) -> str | None:
    """The kind of its incident, if it may share a message with others of that kind."""
    kind: str | None = message.data.get("kind")
    joinable = (
        NOTIFIERS[channel.kind].audience == "chat"
        and (kind == "lost_node" or (kind == "slow_device" and message.data["nodes"]))
        and message.event in ("incident.opened", "incident.resolved")
    )
    return kind if joinable else None


def _place(message: Message) -> tuple[str, list[str]]:
    return message.job, message.data["nodes"]


def note_try(delivery: Delivery, outcome: Outcome, now: datetime) -> None:
    """Update the delivery, without saving it."""
    delivery.attempts += 1
    delivery.status = outcome.status
    delivery.error = fit(outcome.error, 300)
    delivery.due_at = None
    if outcome.result == "sent":
        delivery.state = Delivery.State.SENT
        delivery.sent_at = delivery.sent_at or now
    elif delivery.state == Delivery.State.SENT:
        pass  # only a repeat failed, and another follows
    elif outcome.result == "retry" and now - delivery.created_at < GIVE_UP_AFTER:
        delivery.due_at = now + timedelta(seconds=_backoff_s(delivery))
    else:
        delivery.state = Delivery.State.FAILED


def _backoff_s(delivery: Delivery) -> float:
    return min(2.0 ** min(delivery.attempts - 1, 16), MAX_BACKOFF_S)


@transaction.atomic
def settle(channel: Channel, batch: list[Delivery], outcome: Outcome, now: datetime) -> None:
    """Record a try, and free the channel for its next message."""
    notifier = NOTIFIERS[channel.kind]
    for delivery in batch:
        note_try(delivery, outcome, now)
        if notifier.repeat_s and delivery.sent_at and _still_news(delivery, delivery.sent_at, now):
            delivery.due_at = now + timedelta(seconds=notifier.repeat_s)
    fields = ["state", "attempts", "status", "error", "due_at", "sent_at"]
    Delivery.objects.bulk_update(batch, fields)
    stored = Channel.objects.filter(pk=channel.pk)
    hold_s = min(_backoff_s(batch[0]), MAX_HOLD_S) if outcome.result == "retry" else 0.0
    stored.update(free_at=now + timedelta(seconds=max(notifier.interval_s, outcome.wait_s, hold_s)))
    if outcome.result == "gone":
        stored.update(enabled=False, disabled_reason=batch[0].error)
    changes.announce(None)


def _still_news(delivery: Delivery, sent_at: datetime, now: datetime) -> bool:
    if delivery.message.resolves:
        return now - sent_at < REPEAT_RESOLUTION_FOR
    later = Delivery.objects.filter(channel=delivery.channel_id, subject=delivery.subject)
    return not later.filter(pk__gt=delivery.pk).exists()
