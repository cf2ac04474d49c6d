"""Turns what happened to incidents and proposals into deliveries, each exactly once."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.db import DatabaseError, IntegrityError, transaction
from django.db.models import Case, CharField, Exists, Expression, OuterRef, Q, QuerySet, Value, When
from django.db.models.functions import Concat
from msgspec.structs import replace

from alerts import outbox
from alerts.core import wording
from alerts.core.message import SEVERITIES, Message
from alerts.core.notifiers import NOTIFIERS
from alerts.models import Announcement, Channel, Delivery, Silence
from detection.models import IncidentRow
from scheduling.models import Proposal

# What ended longer ago than this is no news, and is not looked at.
NEWS_FOR = timedelta(days=7)

Tell = Callable[[Any, datetime], None]
logger = logging.getLogger(__name__)


def announce(now: datetime) -> None:
    for untold, tell in _news(now.replace(minute=0, second=0, microsecond=0) - NEWS_FOR):
        _each(untold.all(), tell, now)


@lru_cache(maxsize=1)
def _news(since: datetime) -> list[tuple[QuerySet[Any], Tell]]:
    """In the order of telling. The queries cost more to build than to run, so they are kept."""
    recent = IncidentRow.objects.filter(Q(closed_at=None) | Q(closed_at__gt=since))
    opened = recent.filter(announcement__event="incident.opened")
    over = opened.exclude(closed_at=None, false_alarm=False)
    recovered = opened.filter(recovered_at__isnull=False)
    short = When(fell_short=True, state__in=("applied", "verified"), then=Value("fell_short"))
    return [
        (_untold(recent.filter(confirmed=True), "incident.opened"), _announce_opening),
        (_untold_proposals(Value("created"), since), _announce_proposal),
        (_untold_proposals(Case(short, default="state"), since), _announce_proposal),
        (_untold(over, "incident.resolved"), _announce_resolution),
        (_untold(recovered, "incident.recovered"), _announce_recovery),
    ]


def _each(rows: Iterable[Any], tell: Tell, now: datetime) -> None:
    """A row that cannot be worded holds back no other."""
    for row in rows:
        try:
            tell(row, now)
        except DatabaseError:
            raise
        except Exception:
            logger.exception("Cannot announce %r", row)


def _untold(rows: QuerySet[IncidentRow], event: str) -> QuerySet[IncidentRow]:
    told = Announcement.objects.filter(incident=OuterRef("pk"), event=event)
    return rows.filter(~Exists(told)).select_related("job").order_by("pk")


def _announce_opening(row: IncidentRow, now: datetime) -> None:
    silenced = row.false_alarm or _is_silenced(row.job_id, [row], now)
    if silenced and row.closed_at is None and not row.false_alarm:
        return  # it is told when the silence ends, if it outlasts it
    message = wording.opening(row.incident, _origin(row, row.opened_at))
    channels = [] if silenced else _routed(message)
    _tell(Announcement(incident=row), [(channel, message) for channel in channels], message, now)


def _announce_resolution(row: IncidentRow, now: datetime) -> None:
    reason = "It was marked as a false alarm." if row.false_alarm else row.resolution
    origin = _origin(row, row.closed_at or now)
    _follow_up(row, wording.resolution(row.incident, origin, reason), now)


def _announce_recovery(row: IncidentRow, now: datetime) -> None:
    _follow_up(row, wording.recovery(row.incident, _origin(row, now)), now)


def _follow_up(row: IncidentRow, message: Message, now: datetime) -> None:
    """Whoever heard the opening hears the rest, silence or not, so that no page stays open."""
    openings = Delivery.objects.filter(subject=message.subject, event="incident.opened")
    heard = openings.exclude(state=Delivery.State.FAILED).select_related("channel")
    letters = [(d.channel, replace(message, severity=d.message.severity)) for d in heard]
    _tell(Announcement(incident=row), letters, message, now)


def _untold_proposals(happening: Expression, since: datetime) -> QuerySet[Any]:
    """Proposals, each with the `happening` that has not been told."""
    event = Concat(Value("proposal."), happening, output_field=CharField())
    told = Announcement.objects.filter(proposal=OuterRef("pk"), event=OuterRef("event"))
    recent = Proposal.objects.filter(created_at__gt=since).defer("remedy_body", "previews")
    news = recent.annotate(happening=happening, event=event)
    untold = news.filter(~Exists(told), happening__in=wording.PROPOSAL_TITLES)
    return untold.select_related("job").order_by("pk")


def _announce_proposal(proposal: Any, now: datetime) -> None:
    incidents = list(proposal.incidents.all())
    silenced = _is_silenced(proposal.job_id, incidents, now)
    if silenced and proposal.state == "pending":
        return
    severities = [wording.severity_of(row.incident) for row in incidents]
    data = {
        "state": proposal.state,
        "reason": proposal.state_reason,
        "measured_gain": proposal.measured_gain,
        "incidents": [row.pk for row in incidents[:100]],
    }
    severity = max(severities, key=SEVERITIES.index, default=SEVERITIES[0])
    origin = _origin(proposal, now)
    message = wording.proposal_news(proposal.happening, proposal.option, origin, severity, data)
    # Who heard of the proposal hears its outcome, even if its incident has eased since.
    earlier = Channel.objects.filter(deliveries__subject=message.subject)
    channels = set() if silenced else {*_routed(message), *earlier}
    letters = [(channel, message) for channel in channels]
    _tell(Announcement(proposal=proposal), letters, message, now)


def _origin(row: IncidentRow | Proposal, at: datetime) -> wording.Origin:
    return wording.Origin(id=row.pk, job=row.job.name, site_url=settings.PUBLIC_URL, at=at)


def _routed(message: Message) -> list[Channel]:
    channels = Channel.objects.filter(enabled=True)
    return [c for c in channels if wording.is_routed(message, c.jobs, c.min_severity)]


def _is_silenced(job_id: int, incidents: list[IncidentRow], now: datetime) -> bool:
    """A proposal is silenced with its job, or when all of its incidents are."""
    active = Silence.objects.filter(Q(job=None) | Q(job=job_id), ends_at__gt=now)
    silences: list[tuple[int | None, str | None]] = list(
        active.values_list("incident", "node__name")
    )

    def covers(row: IncidentRow) -> bool:
        nodes = {node for incident, node in silences if incident in (None, row.pk)}
        # Silencing one node must not hide the loss of others with it.
        return None in nodes or bool(row.incident.nodes and nodes >= set(row.incident.nodes))

    return (None, None) in silences or bool(incidents and all(map(covers, incidents)))


def _tell(
    announcement: Announcement,
    letters: Iterable[tuple[Channel, Message]],
    message: Message,
    now: datetime,
) -> None:
    announcement.event = message.event
    deliveries = [
        outbox.new_delivery(channel, letter, due_at=now)
        for channel, letter in letters
        if wording.is_for(NOTIFIERS[channel.kind].audience, message.event)
    ]
    # It fails if another worker told it first, or if a channel was removed just now.
    with suppress(IntegrityError), transaction.atomic():
        announcement.save()
        repeating = Delivery.objects.filter(subject=message.subject, state=Delivery.State.SENT)
        if message.resolves:
            repeating.update(due_at=None)
        Delivery.objects.bulk_create(deliveries)
