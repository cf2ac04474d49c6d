"""Opens, revises and closes the incident of a job that has stopped, from its heartbeats."""

from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import F

from cluster import changes
from cluster.models import Job, Node
from detection import incidents
from detection.core import liveness
from detection.core.hang import Deadlines
from detection.core.liveness import Stoppage
from detection.core.readiness import Attendance
from detection.core.scene import LOST_S, Scene, bitmap, union
from detection.core.verdicts import Evidence, Incident
from detection.heartbeats import Heartbeats
from detection.models import IncidentRow, JobHealth

LOOK_EVERY_S = 0.1
LOOK_EVERY_S_PER_NODE = 0.5 / 2_048
COST_EVERY = timedelta(seconds=10)
# When no agent at all is heard, the likelier fault is in the server's own network.
ISOLATION_S = 90.0
MAX_UNHEARD_NAMES = 100


class Watcher:
    def __init__(self, health: JobHealth) -> None:
        self.heartbeats = Heartbeats()
        self.attendance = Attendance()
        self.scene: Scene | None = None
        # The job's state and why, while heartbeats overrule the detector.
        self.trouble: tuple[str, str] | None = None
        self._deadlines = Deadlines(dict(health.longest_stalls_s))
        self._looked_at: datetime | None = None
        self._stored_at: datetime | None = None

    def advance(
        self,
        job: Job,
        health: JobHealth,
        rows: list[IncidentRow],
        now: datetime,
        listening_since: datetime,
    ) -> None:
        """`rows` are the job's heartbeat incidents that are open or have ranks excluded."""
        nodes = len(self.scene.views) if self.scene else 0
        every = timedelta(seconds=max(LOOK_EVERY_S, nodes * LOOK_EVERY_S_PER_NODE))
        if self._looked_at and self._looked_at <= now < self._looked_at + every:
            return
        self._looked_at = now
        self.heartbeats.refresh(job, now)
        rows = [row for row in rows if not self._outlived(job, row, now)]
        open_row = next((row for row in rows if row.closed_at is None), None)
        known = open_row.stoppage if open_row else None
        ended = job.ended_at is not None and job.attempt == self.heartbeats.attempt
        scene = self.scene = Scene(
            views=[] if ended else self.heartbeats.views,
            now_s=now.timestamp(),
            listening_since_s=listening_since.timestamp(),
            step_s=health.observed_s if health.attempt == self.heartbeats.attempt else None,
            survives=job.description.get("adapts") == "live",
            written_off=frozenset(rank for row in rows for rank in row.excluded_ranks or ()),
            lost_until_s=known.since_s if known and known.kind == "lost_node" else 0.0,
        )
        self.trouble = None
        if open_row and known:
            self._follow(job, open_row, known, scene, now)
        elif scene.views:
            self._examine(job, scene, now)
        for row in rows:
            _readmit_returned(row, scene, now)
        self._deadlines.learn(scene, stopped=bool(known or self.trouble))
        self._take_attendance(job, health, scene, known)

    def _outlived(self, job: Job, row: IncidentRow, now: datetime) -> bool:
        if row.last_attempt == self.heartbeats.attempt:
            return False
        if row.closed_at is None:
            self._close(job, row, row.stoppage, liveness.Ending("The job has been restarted."), now)
        else:
            incidents.update(row, excluded_ranks=None)
        return True

    def _examine(self, job: Job, scene: Scene, now: datetime) -> None:
        found = liveness.diagnose(scene, self._deadlines)
        if found and found.kind == "hang" and self._learn_false_alarms(job):
            found = liveness.diagnose(scene, self._deadlines)
        if found is None or self._is_restarting(job, now):
            return
        if _is_isolated(scene, found, now):
            self.trouble = ("not_measuring", "No agent is heard, of this job or of any other.")
        else:
            self._store(job, None, found, now)

    def _follow(
        self, job: Job, row: IncidentRow, known: Stoppage, scene: Scene, now: datetime
    ) -> None:
        if not scene.views:
            return
        if ending := liveness.ending(known, scene):
            self._close(job, row, known, ending, now)
            return
        revised = liveness.revise(known, liveness.diagnose(scene, self._deadlines), scene)
        stale = self._stored_at is None or now - self._stored_at > COST_EVERY
        # Once every process has gone, the GPUs may be doing other work.
        if _facts(revised) != _facts(known) or (stale and any(v.running for v in scene.heard)):
            self._store(job, row, revised, now)
        elif known.confirmed:
            self.trouble = ("degraded", known.summary)

    @transaction.atomic
    def _close(
        self, job: Job, row: IncidentRow, known: Stoppage, ending: liveness.Ending, now: datetime
    ) -> None:
        end_step = max(self.scene.step or 0, known.step or 0) if self.scene else known.step or 0
        row = self._store(job, row, known, now, end_step)
        incidents.close(row, now, ending.reason, ending.left_out)

    @transaction.atomic
    def _store(
        self,
        job: Job,
        row: IncidentRow | None,
        stoppage: Stoppage,
        now: datetime,
        end_step: int | None = None,
    ) -> IncidentRow:
        views = self.scene.views if self.scene else []
        devices = job.record.world_size or sum(len(v.running) + len(v.dead) for v in views)
        lost_before = row.lost_gpu_hours if row else 0.0
        stopped_h = max(0.0, now.timestamp() - stoppage.since_s) / 3_600
        lost = max(lost_before, devices * stopped_h) if stoppage.confirmed else 0.0
        step = stoppage.step if stoppage.step is not None else job.last_step or 0
        incident = Incident(
            key=row.key if row else f"stop:{now.timestamp():.3f}",
            kind=stoppage.kind,
            attempt=row.last_attempt if row else self.heartbeats.attempt,
            ranks=sorted(stoppage.places),
            nodes=sorted(set(stoppage.places.values())),
            onset_step=step,
            detected_step=row.body["detected_step"] if row else step,
            end_step=end_step,
            summary=stoppage.summary,
            evidence=Evidence(
                measure="heartbeats",
                reasons=stoppage.reasons,
                confidence=stoppage.confidence,
                details=stoppage.details,
            ),
            singled_out=bool(stoppage.places),
            step_share=1.0 if stoppage.confirmed else 0.0,
            lost_gpu_hours=lost,
        )
        added = F("lost_gpu_hours") + (lost - lost_before)
        JobHealth.objects.filter(job=job).update(lost_gpu_hours=added)
        self._stored_at = now
        if stoppage.confirmed and end_step is None:
            self.trouble = ("degraded", stoppage.summary)
        body = incidents.to_json(stoppage)
        return incidents.store(job, incident, now, confirmed=stoppage.confirmed, stoppage_body=body)

    def _learn_false_alarms(self, job: Job) -> bool:
        """An operator has said that these stalls are normal for the job."""
        dismissed = job.incidents.filter(kind="hang", false_alarm=True)
        hangs = [row.incident.evidence.details for row in dismissed]
        for details in hangs:
            self._deadlines.accept(details["phase"], details["halted_s"])
        return bool(hangs)

    def _is_restarting(self, job: Job, now: datetime) -> bool:
        restarts = job.commands.filter(body__type="restart", expires_at__gt=now)
        return restarts.filter(body__attempt=self.heartbeats.attempt).exists()

    def _take_attendance(
        self, job: Job, health: JobHealth, scene: Scene, known: Stoppage | None
    ) -> None:
        down = {*scene.written_off, *(known.places if known and known.confirmed else ())}
        self.attendance = Attendance(
            working=union(view.working for view in scene.heard),
            excused=union(view.idle for view in scene.views) | bitmap(down),
        )
        unheard = sorted(view.name for view in scene.unheard)[:MAX_UNHEARD_NAMES]
        learned = self._deadlines.longest_s
        if (unheard, learned) != (health.unheard_nodes, health.longest_stalls_s):
            stored = JobHealth.objects.filter(job=job)
            stored.update(unheard_nodes=unheard, longest_stalls_s=learned)
            changes.announce(job.pk)


def _facts(stoppage: Stoppage) -> object:
    return (stoppage.kind, stoppage.places, stoppage.confirmed)


def _is_isolated(scene: Scene, found: Stoppage, now: datetime) -> bool:
    if scene.heard or len(scene.unheard) < 2 or scene.now_s - found.since_s > ISOLATION_S:
        return False
    return not Node.objects.filter(heard_at__gt=now - timedelta(seconds=LOST_S / 2)).exists()


def _readmit_returned(row: IncidentRow, scene: Scene, now: datetime) -> None:
    if row.closed_at and row.excluded_ranks:
        since_s = row.closed_at.timestamp()
        alive = union(v.present for v in scene.heard if v.running and v.heard_s > since_s)
        incidents.readmit(row, [rank for rank in row.excluded_ranks if alive >> rank & 1], now)
