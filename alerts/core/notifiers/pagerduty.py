from alerts.core import text
from alerts.core.notifiers.base import LINK_TEXT, Envelope, Notifier, Request, json_request


class PagerDuty(Notifier):
    """Events API v2. The channel's secret is the routing key."""

    audience = "pager"
    interval_s = 0.5

    def build(self, envelope: Envelope) -> Request:
        message = text.clean(envelope.message, text.tagless)
        event: dict[str, object] = {
            "routing_key": envelope.secret,
            "event_action": "resolve" if message.resolves else "trigger",
            # The page's address tells apart two installations that share a routing key.
            "dedup_key": f"{message.subject} {message.url}"[:255],
        }
        if not message.resolves:
            event["links"] = [{"href": message.url, "text": LINK_TEXT}]
            event["payload"] = {
                "summary": f"{message.title}: {message.text}"[:1_024],
                "source": text.fit(message.job or "resihp", 255, text.tagless),
                "severity": message.severity,
                "timestamp": message.at,
                "custom_details": dict(message.facts),
            }
        return json_request(envelope.url, event)

    def secret_problem(self, secret: str) -> str | None:
        return None if secret else "A PagerDuty channel needs its routing key."
