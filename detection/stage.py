"""Detection's turn in the worker loop."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from django.db import DatabaseError
from django.db.models import Q

from cluster import changes
from cluster.models import Job
from detection import incidents, probing
from detection.heartbeats import FORGOTTEN_AFTER
from detection.judging import Judge, Overtaken
from detection.models import IncidentRow, JobHealth
from detection.watching import Watcher


@dataclass
class _Tracker:
    """What is kept in memory of a job. All of it can be rebuilt from the database."""

    judge: Judge
    watcher: Watcher


_trackers: dict[int, _Tracker] = {}


def advance(job: Job, now: datetime, listening_since: datetime) -> bool:
    """Work on the job for a fraction of a second. Returns whether it has a backlog."""
    try:
        return _advance(job, now, listening_since)
    except Overtaken:
        forget(job.pk)
        return True
    except Exception as error:
        forget(job.pk)
        with suppress(DatabaseError):
            reason = f"Detection failed: {error!r:.300}"
            JobHealth.objects.filter(job=job).update(
                state="not_measuring", state_reason=reason, overruled=True
            )
        raise


def forget(job_id: int) -> None:
    _trackers.pop(job_id, None)


def _advance(job: Job, now: datetime, listening_since: datetime) -> bool:
    health, _ = JobHealth.objects.defer("profile_body", "findings_body").get_or_create(job=job)
    tracker = _trackers.get(job.pk)
    if tracker is None or tracker.judge.samples != health.samples:
        tracker = _trackers[job.pk] = _Tracker(Judge(job, health, now), Watcher(health))
    judge, watcher = tracker.judge, tracker.watcher

    rows = _unsettled(job)
    stoppages = [row for row in rows if row.stoppage_body]
    watcher.advance(job, health, stoppages, now, listening_since)
    behind = judge.advance(job, health, now, listening_since, watcher.attendance)
    judged = judge.samples != health.samples
    if judged:
        health.refresh_from_db(fields=["state", "state_reason", "observed_s", "overruled"])
    _show_trouble(job, health, watcher.trouble)

    scene = watcher.scene
    over = None if judge.arrivals.pending else _why_over(job, bool(scene and scene.views), now)
    for row in _unsettled(job) if rows or judged or watcher.trouble else ():
        if row.closed_at and (over or row.body["attempt"] < job.attempt):
            incidents.update(row, excluded_ranks=None)
        elif over:
            incidents.close(row, now, over)
        elif scene and scene.views:
            probing.advance(job, health, row, scene, now)
    return behind


def _unsettled(job: Job) -> list[IncidentRow]:
    return list(job.incidents.filter(Q(closed_at=None) | Q(excluded_ranks__isnull=False)))


def _why_over(job: Job, beating: bool, now: datetime) -> str | None:
    if beating:
        return None
    if job.ended_at:
        return "The job has ended."
    quiet = now - (job.last_record_at or job.created_at) > FORGOTTEN_AFTER
    return "The job has not been heard from for a day." if quiet else None


def _show_trouble(job: Job, health: JobHealth, trouble: tuple[str, str] | None) -> None:
    """Heartbeats overrule the last verdict, which is restored when they have nothing to say."""
    if trouble and trouble != (health.state, health.state_reason):
        state, reason = trouble
        throughput = 0.0 if state == "degraded" else None
    elif not trouble and health.overruled:
        last = job.summaries.order_by("-sample").values_list("state", flat=True).first()
        state, reason, throughput = last or "calibrating", "", None
    else:
        return
    JobHealth.objects.filter(job=job).update(
        state=state, state_reason=reason, throughput=throughput, overruled=bool(trouble)
    )
    changes.announce(job.pk)
