"""When each of a worker's jobs next gets a turn."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

# Timeouts and plans come due without any change, so a quiet job still gets turns: after this share
# of the time for which it has been quiet, within these bounds.
SHARE_OF_QUIET = 1 / 40
LEAST_WAIT_S, MOST_WAIT_S = 0.5, 300.0
AFTER_FAILURE_S = 5.0


@dataclass
class _Slot:
    due_s: float = -math.inf
    changed_s: float = -math.inf
    known: bool = False  # it has changed or had a turn
    barred_until_s: float = -math.inf


class Rota:
    """A job that has changed is due at once, and a finished one costs next to nothing."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}

    def assign(self, jobs: set[int]) -> set[int]:
        """New jobs are due. Returns the jobs that are no longer on the rota."""
        lost = self._slots.keys() - jobs
        self._slots = {job: self._slots.get(job) or _Slot() for job in sorted(jobs, reverse=True)}
        return lost

    def touch(self, jobs: Iterable[int | None], now_s: float) -> None:
        for job in jobs:
            if job is not None and (slot := self._slots.get(job)):
                slot.due_s = max(slot.barred_until_s, min(slot.due_s, now_s))
                slot.changed_s, slot.known = now_s, True

    def due(self, now_s: float) -> list[int]:
        """The longest waiting first. Old jobs that a start made due come last, newest first."""
        due = [(job, slot) for job, slot in self._slots.items() if slot.due_s <= now_s]
        due.sort(key=lambda entry: entry[1].due_s if entry[1].known else math.inf)
        return [job for job, _ in due]

    def served(self, job: int, now_s: float, last_record_age_s: float) -> None:
        slot = self._slots[job]
        quiet_s = min(now_s - slot.changed_s, last_record_age_s)
        slot.due_s = now_s + min(MOST_WAIT_S, max(LEAST_WAIT_S, quiet_s * SHARE_OF_QUIET))
        slot.known = True

    def failed(self, job: int, now_s: float) -> None:
        """A job whose turns keep failing must not use up the others' time."""
        slot = self._slots[job]
        slot.due_s = slot.barred_until_s = now_s + AFTER_FAILURE_S
