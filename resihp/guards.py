"""Checks that come before Django, which reads a whole body before it asks who sent it."""

from channels.db import database_sync_to_async
from django.conf import settings
from django.contrib.sessions.backends.db import SessionStore
from django.http import parse_cookie

from cluster.access import find_token
from cluster.api.formats import MAX_BODY_BYTES
from cluster.errors import Refused, TooLarge
from cluster.ingest.push import MAX_PUSH_BYTES
from cluster.sockets.asgi import Application, Message, Receive, Scope, Send, header, refuse
from cluster.sockets.database import UNAVAILABLE, UNAVAILABLE_DETAIL


class _Stranger(Refused):
    status = 401


def limit_bodies(application: Application) -> Application:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        declared = int(header(scope, b"content-length") or 0)
        seen, known, reading = 0, False, True

        async def receive_within_limits() -> Message:
            nonlocal seen, known, reading
            if max(seen, declared) > MAX_BODY_BYTES and not known:
                known = await database_sync_to_async(_is_known, thread_sensitive=False)(scope)
                if not known:
                    raise _Stranger("Sign in, or send a valid token.")
            message = await receive()
            seen += len(message.get("body", b""))
            if max(seen, declared) > MAX_PUSH_BYTES:
                raise TooLarge(f"The body is over the limit of {MAX_PUSH_BYTES} bytes. Split it.")
            return message

        async def send_noted(message: Message) -> None:
            nonlocal reading
            reading = False
            await send(message)

        try:
            await application(scope, receive_within_limits, send_noted)
        except Refused as error:
            await refuse(scope, send, error.status, str(error))
        except (*UNAVAILABLE, OSError):
            if not reading:
                raise
            await refuse(scope, send, 503, UNAVAILABLE_DETAIL)

    return guarded


def _is_known(scope: Scope) -> bool:
    if find_token(header(scope, b"authorization")):
        return True
    key = parse_cookie(header(scope, b"cookie")).get(settings.SESSION_COOKIE_NAME)
    return "_auth_user_id" in SessionStore(key)


def same_origin(application: Application) -> Application:
    """Browsers let any page open a socket to any site, and say only which page it was."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if _is_own(header(scope, b"origin"), header(scope, b"host")):
            await application(scope, receive, send)
        else:
            await refuse(scope, send, 403, "Sockets may be opened only from this site's pages.")

    return guarded


def _is_own(origin: str, host: str) -> bool:
    own = (f"http://{host}", f"https://{host}", *settings.CSRF_TRUSTED_ORIGINS)
    return not origin or origin in own
