"""Word that a job has changed. It carries no data: whoever hears it reads the database."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import contextmanager

from django.db import transaction

Changed = set[int | None]  # job ids, and None for what belongs to no job
LISTEN_EVERY_S = 1.0


class Mailbox:
    """Collects changes from any thread. Repeats merge, so a slow reader costs nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed: Changed = set()

    def put(self, changed: Iterable[int | None]) -> None:
        with self._lock:
            self._changed.update(changed)

    def take(self) -> Changed:
        with self._lock:
            taken, self._changed = self._changed, set()
        return taken


_mailboxes: list[Mailbox] = []


@contextmanager
def subscribe() -> Iterator[Mailbox]:
    mailbox = Mailbox()
    _mailboxes.append(mailbox)
    try:
        yield mailbox
    finally:
        _mailboxes.remove(mailbox)


def deliver(changed: Changed, sender: Mailbox | None = None) -> None:
    for mailbox in _mailboxes.copy():
        if mailbox is not sender:
            mailbox.put(changed)


def announce(job_id: int | None) -> None:
    """Takes effect when the present transaction commits, or at once outside one."""
    transaction.on_commit(lambda: deliver({job_id}))


async def listen() -> AsyncGenerator[Changed, None]:
    """What has changed in each second, which may be nothing."""
    with subscribe() as mailbox:
        while True:
            await asyncio.sleep(LISTEN_EVERY_S)
            yield mailbox.take()
