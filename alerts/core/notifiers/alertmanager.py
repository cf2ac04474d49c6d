from alerts.core import text
from alerts.core.notifiers.base import Envelope, Notifier, Request, json_request


class Alertmanager(Notifier):
    """The channel's URL ends in /api/v2/alerts."""

    audience = "pager"
    interval_s = 0.0
    repeat_s = 60.0  # it resolves an alert that it has not heard for five minutes

    def build(self, envelope: Envelope) -> Request:
        # Alertmanager passes these on to chat, so they are made harmless here.
        message = text.clean(envelope.message, text.tagless)
        facts = {label.lower().replace(" ", "_"): value for label, value in message.facts}
        alert = {
            # Labels are the alert's identity, so none may change before it resolves.
            "labels": {
                "alertname": "TrainingIncident",
                "training_job": text.fit(message.job or "resihp", 255, text.tagless),
                "subject": message.subject,
                "severity": message.severity,
            },
            "annotations": {"summary": message.title, "description": message.text, **facts},
            "generatorURL": message.url,
            "endsAt" if message.resolves else "startsAt": message.at,
        }
        return json_request(envelope.url, [alert])
