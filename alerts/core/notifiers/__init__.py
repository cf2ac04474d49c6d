"""One small formatter for each service."""

from alerts.core.notifiers.alertmanager import Alertmanager
from alerts.core.notifiers.base import Notifier
from alerts.core.notifiers.discord import Discord
from alerts.core.notifiers.feishu import Feishu
from alerts.core.notifiers.mattermost import Mattermost
from alerts.core.notifiers.pagerduty import PagerDuty
from alerts.core.notifiers.slack import Slack
from alerts.core.notifiers.teams import Teams
from alerts.core.notifiers.webhook import Webhook

NOTIFIERS: dict[str, Notifier] = {
    "slack": Slack(),
    "discord": Discord(),
    "teams": Teams(),
    "mattermost": Mattermost(),
    "feishu": Feishu(),
    "pagerduty": PagerDuty(),
    "alertmanager": Alertmanager(),
    "webhook": Webhook(),
}
