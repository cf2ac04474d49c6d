"""The ranks that a coordinator can reach, and what state they hold."""

from collections.abc import Set

from resihp_agent.runtime.messages import Commit, Hello, Status
from resihp_agent.runtime.settings import Address, Settings
from resihp_agent.runtime.sharding import Holding


class Roster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.stores: dict[int, Address] = {}
        self.statuses: dict[int, Status] = {}
        self.commit: Commit | None = None  # the latest that anyone has seen
        self.asked_at = 0.0  # when the ranks were last asked to stop, or one arrived
        self._complete = False

    @property
    def present(self) -> Set[int]:
        return self.stores.keys()

    @property
    def available(self) -> Set[int]:
        """Present, and not stuck: they answered the last halt."""
        return self.statuses.keys()

    def join(self, hello: Hello, now: float) -> None:
        self.stores[hello.rank] = hello.store
        self.statuses[hello.rank] = hello.status
        self.asked_at = now
        seen = hello.status.commit
        if seen and (self.commit is None or seen.round > self.commit.round):
            self.commit = seen

    def leave(self, rank: int) -> None:
        del self.stores[rank]
        self.statuses.pop(rank, None)

    def ask(self, now: float) -> None:
        self.statuses.clear()
        self.asked_at = now

    def answered(self, now: float) -> bool:
        return (
            len(self.statuses) == len(self.stores) or now - self.asked_at > self._settings.silence_s
        )

    def complete(self, now: float) -> bool:
        """Whether every living rank has had time to find this coordinator."""
        everyone = len(self.stores) == self._settings.world_size
        self._complete |= everyone or now - self.asked_at > self._settings.silence_s
        return self._complete

    def missed_commit(self) -> list[int]:
        """Ranks that were ready for the latest commit, but lost its coordinator before it came."""
        latest = self.commit.round if self.commit else None
        return [
            rank for rank, status in self.statuses.items() if latest and status.prepared == latest
        ]

    def holders(self) -> dict[int, Holding]:
        return {
            rank: status.holding
            for rank, status in self.statuses.items()
            if status.holding and status.commit == self.commit
        }
