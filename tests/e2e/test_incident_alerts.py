"""A real server, from a pushed trace to a message, through kills."""

import re

import pytest
import standardwebhooks

from tests.support.incidents import slow_rank, steps
from tests.support.receiver import HANG, Receiver
from tests.support.server import wait_for

LAYOUT = {"type": "job", "job": "llama", "tp": 1, "pp": 1, "dp": 4}


def test_an_alert_survives_a_kill_in_mid_delivery(start_server):
    server = start_server(RESIHP_WEBHOOK_ALLOW="127.0.0.0/8")
    with Receiver(HANG) as program, Receiver((500, "", {})) as chat:
        secret = re.search(r"whsec_\S+", server.command("channel", "add", "webhook", program.url))
        server.command("channel", "add", "slack", "-", "--job", "lla*", stdin=chat.url)
        server.push([LAYOUT, *steps(range(60), slow=slow_rank(1, 20, 30))]).raise_for_status()
        wait_for(lambda: program.requests and len(chat.requests) == 3)
        assert f"{server.url}/incidents/1/" in chat.requests[1].json["text"]

        server.kill()
        server.start()
        wait_for(lambda: len(program.requests) == 3)
        assert program.events == ["incident.opened", "incident.opened", "incident.resolved"]
        lost, again, _ = program.requests
        assert lost.headers["webhook-id"] == again.headers["webhook-id"]
        assert standardwebhooks.Webhook(secret[0]).verify(again.body, again.headers) == lost.json
        assert len(server.results("incidents/")) == 1
        assert len(server.get("jobs/1/export/").text.splitlines()) == 61


@pytest.mark.soak
def test_kills_in_a_backlog_change_no_incident(server):
    def flapping(step, rank):
        return 1.5 if rank == step // 100 % 4 and 50 <= step % 100 < 60 else 1.0

    def judged():
        return server.get("jobs/1/health/").json()["samples"]

    server.push([LAYOUT, *steps(range(5_000), slow=flapping)]).raise_for_status()
    for at_least in range(100, 4_000, 700):
        wait_for(lambda: judged() >= at_least, every_s=0.05)  # noqa: B023
        server.kill()
        server.start()
    wait_for(lambda: judged() == 5_000)
    found = [(i["ranks"], i["onset_step"]) for i in reversed(server.results("incidents/"))]
    assert found == [([n % 4], 100 * n + 50) for n in range(50)]
