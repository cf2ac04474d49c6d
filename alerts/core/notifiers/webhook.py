import base64
import hmac
import secrets

import msgspec

from alerts.core.notifiers.base import Envelope, Notifier, Reply, Request, Result

_PREFIX = "whsec_"


class Webhook(Notifier):
    """JSON for programs, signed as the Standard Webhooks specification says."""

    audience = "program"
    interval_s = 0.0

    def build(self, envelope: Envelope) -> Request:
        message = envelope.message
        data = {"job": message.job, "severity": message.severity, "url": message.url}
        body = msgspec.json.encode(
            {"type": message.event, "timestamp": message.at, "data": data | message.data}
        )
        timestamp = str(int(envelope.now.timestamp()))
        signed = f"{envelope.message_id}.{timestamp}.".encode() + body
        signature = base64.b64encode(hmac.digest(_key(envelope.secret), signed, "sha256"))
        headers = {
            "webhook-id": envelope.message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{signature.decode()}",
        }
        return Request(envelope.url, body, headers)

    def secret_problem(self, secret: str) -> str | None:
        try:
            valid = 24 <= len(_key(secret)) <= 64
        except ValueError:
            valid = False
        return None if valid else f"A webhook secret is {_PREFIX} and 24 to 64 bytes in base64."

    def judge_failure(self, reply: Reply) -> Result:
        return "retry"  # a receiver that is being deployed may answer anything


def new_secret() -> str:
    return _PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def _key(secret: str) -> bytes:
    return base64.b64decode(secret.removeprefix(_PREFIX), validate=True)
