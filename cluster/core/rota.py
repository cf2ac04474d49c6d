"""When each of a worker's jobs next gets a turn."""

from collections.abc import Iterable
from dataclasses import dataclass

BUSY_EVERY_S = 0.5  # without any change, for timeouts and for plans that are being computed
BUSY_FOR_S = 120.0
QUIET_EVERY_S = 15.0


@dataclass
class _Slot:
    due_s: float = 0.0
    busy_until_s: float = 0.0


class Rota:
    """A job that has changed is due at once. Years of finished jobs cost next to nothing."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}

    def assign(self, jobs: set[int], now_s: float) -> set[int]:
        """Returns the jobs that are no longer on the rota."""
        lost = self._slots.keys() - jobs
        fresh_until_s = now_s + QUIET_EVERY_S
        self._slots = {job: self._slots.get(job) or _Slot(0, fresh_until_s) for job in jobs}
        return lost

    def touch(self, jobs: Iterable[int | None], now_s: float) -> None:
        for job in jobs:
            if job in self._slots:
                slot = self._slots[job]
                slot.due_s, slot.busy_until_s = min(slot.due_s, now_s), now_s + BUSY_FOR_S

    def due(self, now_s: float) -> list[int]:
        """Busy jobs first, then the longest waiting."""
        due = [(job, slot) for job, slot in self._slots.items() if slot.due_s <= now_s]
        due.sort(key=lambda entry: (entry[1].busy_until_s <= now_s, entry[1].due_s))
        return [job for job, _ in due]

    def served(self, job: int, now_s: float) -> None:
        slot = self._slots[job]
        slot.due_s = now_s + (BUSY_EVERY_S if now_s < slot.busy_until_s else QUIET_EVERY_S)
