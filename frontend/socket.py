"""The browser socket. It says which jobs have changed, and the page then fetches itself."""

import asyncio
import time
from contextlib import aclosing, suppress
from types import SimpleNamespace
from typing import Any

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer
from django.contrib.auth import get_user

from cluster import changes
from cluster.access import role_of

RECHECK_S = 10  # the session is checked, and the browser hears something, at least this often
SEND_TIMEOUT_S = 10
POLICY_VIOLATION = 1008


class BrowserSocket(AsyncJsonWebsocketConsumer):  # type: ignore[misc]
    """Each browser has its own task and mailbox, so one that stalls holds up nobody."""

    _relay: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        if not await self._may_view():
            await self.close()
            return
        await self.accept()
        self._relay = asyncio.create_task(self._relay_changes())

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        await self.close(POLICY_VIOLATION, "This socket only sends.")

    async def disconnect(self, code: int) -> None:
        if self._relay:
            self._relay.cancel()

    async def _relay_changes(self) -> None:
        # Sending on a socket that has closed raises one of these. The page reconnects.
        with suppress(OSError, RuntimeError):
            try:
                await self._send_until_signed_out()
            finally:
                await self.close()

    async def _send_until_signed_out(self) -> None:
        await self._tell(set())
        checked_at = time.monotonic()
        async with aclosing(changes.listen()) as updates:
            async for changed in updates:
                if time.monotonic() - checked_at > RECHECK_S:
                    if not await self._may_view():
                        return
                    checked_at = time.monotonic()
                elif not changed:
                    continue
                await self._tell(changed)

    async def _tell(self, changed: changes.Changed) -> None:
        await asyncio.wait_for(self.send_json({"jobs": list(changed)}), SEND_TIMEOUT_S)

    async def _may_view(self) -> bool:
        return bool(await database_sync_to_async(_has_role)(self.scope["session"]))


def _has_role(session: Any) -> bool:
    """Read the session afresh, so that signing out or a removal ends an open socket."""
    request: Any = SimpleNamespace(session=session.__class__(session.session_key))
    return role_of(get_user(request)) is not None


application = BrowserSocket.as_asgi()
