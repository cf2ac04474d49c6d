"""The database, from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from django.db import InterfaceError, InternalError, OperationalError, connections

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# Down, locked, full, or read-only after a failover: worth another try on a new connection.
UNAVAILABLE = (OperationalError, InterfaceError, InternalError)
UNAVAILABLE_DETAIL = "The database is unavailable or its disk is full. Try again."


class DatabaseThread:
    """A thread with a connection of its own, so that a slow page cannot hold up the agents."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    async def run(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        def call() -> Result:
            try:
                return work(*arguments)
            except UNAVAILABLE:
                connections.close_all()  # the next call connects afresh
                raise

        return await asyncio.get_running_loop().run_in_executor(self._executor, call)

    async def close(self) -> None:
        await self.run(connections.close_all)
        self._executor.shutdown()
