"""What an operator can do to channels and silences."""

from collections.abc import Sequence
from datetime import timedelta

import httpx
from django.conf import settings
from django.db import transaction
from django.utils import timezone

from alerts import outbox, sending
from alerts.core.message import SEVERITIES
from alerts.core.notifiers import NOTIFIERS
from alerts.core.notifiers.webhook import new_secret
from alerts.core.wording import trial_message
from alerts.models import Channel, Delivery, Silence
from cluster import audit, changes
from cluster.errors import Invalid
from cluster.models import Job, Node
from detection.models import IncidentRow

KINDS = tuple(NOTIFIERS)
MAX_TEXT_CHARS = 2_000
MAX_JOB_PATTERNS = 100
MAX_SILENCE_S = 30 * 86_400


@transaction.atomic
def add_channel(
    kind: str,
    url: str,
    actor: str,
    *,
    name: str = "",
    secret: str = "",
    jobs: Sequence[str] = (),
    min_severity: str = "info",
) -> Channel:
    """A webhook with no secret is given one. Show it to the user now, and never again."""
    if kind == "webhook" and not secret:
        secret = new_secret()
    channel = Channel(
        kind=kind,
        name=name or kind,
        url=url,
        secret=secret,
        jobs=list(jobs),
        min_severity=min_severity,
    )
    _check(channel)
    channel.save()
    _record(channel, actor, "channel.added")
    return channel


@transaction.atomic
def update_channel(
    channel_id: int,
    actor: str,
    *,
    name: str | None = None,
    url: str | None = None,
    secret: str | None = None,
    jobs: list[str] | None = None,
    min_severity: str | None = None,
    enabled: bool | None = None,
) -> Channel:
    """None leaves a setting as it is."""
    given = {"name": name, "url": url, "secret": secret, "jobs": jobs, "enabled": enabled}
    given |= {"min_severity": min_severity, "disabled_reason": "" if enabled else None}
    changed = {field: value for field, value in given.items() if value is not None}
    channel = Channel.objects.get(pk=channel_id)
    for field, value in changed.items():
        setattr(channel, field, value)
    _check(channel)
    channel.save(update_fields=changed)
    _record(channel, actor, "channel.updated")
    return channel


@transaction.atomic
def remove_channel(channel_id: int, actor: str) -> None:
    channel = Channel.objects.get(pk=channel_id)
    _record(channel, actor, "channel.removed")
    channel.delete()


def test_channel(channel_id: int, actor: str) -> Delivery:
    """Send one message now, with no retry. It waits for the answer, up to 15 s."""
    channel = Channel.objects.get(pk=channel_id)
    _record(channel, actor, "channel.tested")
    message = trial_message(actor, settings.PUBLIC_URL, timezone.now())
    delivery = outbox.new_delivery(channel, message, due_at=None)
    outbox.note_try(delivery, sending.try_once(channel, delivery, message), timezone.now())
    if delivery.state == Delivery.State.PENDING:
        delivery.state = Delivery.State.FAILED
    delivery.due_at = None
    delivery.save()
    return delivery


@transaction.atomic
def add_silence(
    actor: str,
    duration_s: float,
    *,
    job: Job | None = None,
    node: Node | None = None,
    incident: IncidentRow | None = None,
    reason: str = "",
) -> Silence:
    """With no job, node or incident, it silences everything."""
    if not 0 < duration_s <= MAX_SILENCE_S:
        raise Invalid("A silence must last more than 0 seconds and at most 30 days.")
    _check_text("reason", reason)
    silence = Silence.objects.create(
        job=job,
        node=node,
        incident=incident,
        reason=reason,
        created_by=actor,
        ends_at=timezone.now() + timedelta(seconds=duration_s),
    )
    audit.record(actor, "silence.added", job=job, subject=f"silence:{silence.pk}", detail=reason)
    changes.announce(None)
    return silence


@transaction.atomic
def end_silence(silence_id: int, actor: str) -> Silence:
    now = timezone.now()
    ended = Silence.objects.filter(pk=silence_id, ends_at__gt=now).update(ends_at=now)
    silence = Silence.objects.get(pk=silence_id)
    if ended:
        audit.record(actor, "silence.ended", job=silence.job, subject=f"silence:{silence_id}")
        changes.announce(None)
    return silence


def _check(channel: Channel) -> None:
    if channel.kind not in NOTIFIERS:
        raise Invalid(f"The kind must be one of: {', '.join(KINDS)}.")
    if channel.min_severity not in SEVERITIES:
        raise Invalid(f"The severity must be one of: {', '.join(SEVERITIES)}.")
    if len(channel.jobs) > MAX_JOB_PATTERNS:
        raise Invalid(f"A channel takes at most {MAX_JOB_PATTERNS} job patterns.")
    for what, text in {"name": channel.name, "URL": channel.url, "secret": channel.secret}.items():
        _check_text(what, text)
    for pattern in channel.jobs:
        _check_text("job pattern", pattern)
    if problem := NOTIFIERS[channel.kind].secret_problem(channel.secret):
        raise Invalid(problem)
    if not _is_web_address(channel.url):
        raise Invalid("The URL must start with http:// or https:// and name a host.")


def _is_web_address(text: str) -> bool:
    try:
        url = httpx.URL(text)
        named = bool(url.host) and " " not in text and 0 < (url.port or 80) < 65_536
    except (httpx.InvalidURL, ValueError):
        return False
    return named and url.scheme in ("http", "https")


def _check_text(what: str, text: str) -> None:
    if len(text) > MAX_TEXT_CHARS or not text.isprintable():
        raise Invalid(f"The {what} must be one line of at most {MAX_TEXT_CHARS:,} characters.")


def _record(channel: Channel, actor: str, action: str) -> None:
    detail = f"{channel.name} ({channel.kind} at {channel.host})"
    audit.record(actor, action, subject=f"channel:{channel.pk}", detail=detail)
    changes.announce(None)
