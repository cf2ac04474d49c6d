"""The worker loop: each job's stages in turn, then the work that belongs to no job."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib import import_module
from typing import Any

from django.db import connection
from django.utils import timezone
from prometheus_client import Counter

from cluster import changes, pulses
from cluster.core.rota import Rota
from cluster.leases import Leases
from cluster.models import Job, Pulse
from cluster.sockets.database import UNAVAILABLE

log = logging.getLogger(__name__)

TICK_S = 0.2
ROUND_S = 1.0  # leases, pulses and alerts get their turn at least this often
PRUNE_EVERY_S = 10.0
RETRY_S = 1.0
ERRORS = Counter("resihp_worker_errors", "Turns of a stage that failed", ["stage"])


def _call(module: str, name: str, *arguments: Any) -> Any:
    try:
        function = getattr(import_module(module), name)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return None
    return function(*arguments)


class Worker:
    def __init__(self) -> None:
        self._pulser = pulses.Pulser(Pulse.Kind.WORKER)
        self._rota = Rota()
        self._leases: Leases | None = None
        self._jobs: set[int] = set()
        self._renew_at_s = self._prune_at_s = 0.0
        self._logged_s: dict[tuple[str, str], float] = {}
        self._pulser.beat(timezone.now())

    def run(self, stop: threading.Event) -> None:
        with changes.subscribe() as mailbox:
            while not stop.is_set():
                started_s = time.monotonic()
                try:
                    behind = self._round(mailbox.take())
                except Exception as error:
                    self._recover(error)
                    stop.wait(RETRY_S)
                else:
                    stop.wait(0 if behind else started_s + TICK_S - time.monotonic())
        self._assign(set())
        connection.close()

    def _round(self, changed: changes.Changed) -> bool:
        """Returns whether work is left over."""
        leases = self._leases = self._leases or Leases()
        started_s = time.monotonic()
        if started_s >= self._renew_at_s or (not leases.shared and changed - {None} - self._jobs):
            self._renew_at_s = started_s + ROUND_S
            self._assign(leases.refresh())
            self._pulser.beat(timezone.now())
        self._rota.touch(changed, started_s)
        behind = False
        for job_id in self._rota.due(started_s):
            leases.check()
            behind |= self._turn(job_id)
            if time.monotonic() > started_s + ROUND_S:
                behind = True
                break
        if leases.leads:
            leases.check()
            self._chores(timezone.now())
        return behind

    def _turn(self, job_id: int) -> bool:
        job, now, behind = Job.objects.get(pk=job_id), timezone.now(), False
        with self._contained("detection", job.name):
            since = pulses.listening_since(now)
            behind = bool(_call("detection.stage", "advance", job, now, since))
        with self._contained("scheduling", job.name):
            _call("scheduling.stage", "advance", job, timezone.now())
        self._rota.served(job_id, time.monotonic())
        if behind:
            self._rota.touch([job_id], time.monotonic())
        return behind

    def _chores(self, now: datetime) -> None:
        with self._contained("alerts"):
            _call("alerts.stage", "advance", now)

    def _assign(self, jobs: set[int]) -> None:
        self._jobs = jobs
        for job_id in self._rota.assign(jobs, time.monotonic()):
            _call("detection.stage", "forget", job_id)

    def _recover(self, error: Exception) -> None:
        if isinstance(error, UNAVAILABLE):
            log.warning("The worker cannot use the database: %s", error)
        else:
            log.error("The worker failed, and starts afresh", exc_info=error)
        connection.close()
        self._leases, self._renew_at_s = None, 0
        self._assign(set())

    @contextmanager
    def _contained(self, stage: str, job: str = "") -> Iterator[None]:
        """One job's failure stops no other. A failure that repeats is logged once a minute."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UNAVAILABLE) and not (
                connection.connection and connection.is_usable()
            ):
                raise
            ERRORS.labels(stage).inc()
            if time.monotonic() >= self._logged_s.get((stage, job), 0):
                self._logged_s[stage, job] = time.monotonic() + 60
                log.exception("The %s stage failed", stage, extra={"job": job} if job else None)
