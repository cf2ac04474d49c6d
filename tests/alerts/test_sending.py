from datetime import timedelta

import pytest
from django.utils import timezone

from alerts import outbox, sending, services, stage
from alerts.models import Channel, Delivery
from detection import incidents
from tests.support.incidents import stored_incident
from tests.support.receiver import HANG
from tests.support.server import wait_for

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def turn(monkeypatch):
    """Move the clock on, run the stage, and wait for its requests."""
    clock = [timezone.now() + timedelta(minutes=10)]  # past the rows that the test will create
    monkeypatch.setattr(timezone, "now", lambda: clock[0])

    def run(after_s=0.0, wait=True):
        clock[0] += timedelta(seconds=after_s)
        stage.advance(clock[0])
        if wait:
            sending.finish(60)

    return run


def test_failures_back_off_and_keep_the_order(receiver, turn):
    mock = receiver(*[(500, "", {})] * 3)
    services.add_channel("webhook", mock.url, "ann")
    incidents.close(stored_incident(), timezone.now(), "Over.")
    seen = []
    for _ in range(9):
        turn(1)
        seen.append(len(mock.requests))
    assert seen == [1, 2, 2, 3, 3, 3, 3, 4, 5]
    assert mock.events == ["incident.opened"] * 4 + ["incident.resolved"]
    assert len({request.headers["webhook-id"] for request in mock.requests}) == 2


def test_a_message_that_always_fails_does_not_block_its_channel(receiver, turn):
    mock = receiver(*[(500, "", {})] * 5)
    services.add_channel("webhook", mock.url, "ann")
    first, second = stored_incident(key="a"), stored_incident(key="b")
    for after_s in (0, 1, 2, 4, 8, outbox.MAX_HOLD_S):
        turn(after_s)
    assert [request.json["data"]["id"] for request in mock.requests] == [first.pk] * 5 + [second.pk]


def test_retry_after_holds_the_whole_channel_and_messages_are_paced(receiver, turn):
    mock = receiver((429, "", {"Retry-After": 30}))
    services.add_channel("slack", mock.url, "ann")
    stored_incident(key="a"), stored_incident(key="b")
    seen = []
    for after_s in (0, 29, 1, 0.5, 0.5):
        turn(after_s)
        seen.append(len(mock.requests))
    assert seen == [1, 1, 2, 2, 3]
    assert set(Delivery.objects.values_list("state", flat=True)) == {"sent"}


def test_it_gives_up_after_a_day_and_logs_no_secret(receiver, turn):
    mock = receiver(*[(503, "Cannot POST /hooks/T0SECRETPATH\x00", {})] * 2)
    services.add_channel("slack", mock.url, "ann")
    stored_incident()
    turn()
    turn(outbox.GIVE_UP_AFTER.total_seconds())
    delivery = Delivery.objects.get()
    assert (delivery.state, delivery.attempts, delivery.status) == ("failed", 2, 503)
    assert delivery.error.strip() == "HTTP 503 Cannot POST [secret]"


def test_an_endpoint_that_is_gone_is_switched_off(receiver, turn):
    mock = receiver((410, "", {}))
    channel = services.add_channel("webhook", mock.url, "ann")
    stored_incident(key="a"), stored_incident(key="b")
    turn(), turn(60)
    assert (len(mock.requests), Channel.objects.get().disabled_reason) == (1, "HTTP 410")
    services.update_channel(channel.pk, "ann", enabled=True)
    turn(1)
    assert len(mock.requests) == 2


def test_a_hanging_endpoint_delays_no_other_and_is_not_asked_twice(receiver, turn):
    stuck, well = receiver(HANG), receiver()
    for mock in (stuck, well):
        services.add_channel("slack", mock.url, "ann")
    stored_incident()
    turn(wait=False)
    wait_for(
        lambda: stuck.requests and Delivery.objects.filter(state="sent").exists(), every_s=0.02
    )
    turn(60, wait=False)
    assert Channel.objects.order_by("pk")[0].free_at > timezone.now()  # so no other worker sends
    stuck.closing.set()
    sending.finish(60)
    assert (len(stuck.requests), len(well.requests)) == (1, 1)


def test_a_private_address_is_refused_and_logged(receiver, turn, settings):
    mock = receiver()
    settings.WEBHOOK_ALLOW = ""
    services.add_channel("slack", mock.url, "ann")
    stored_incident()
    turn()
    assert not mock.requests
    assert "RESIHP_WEBHOOK_ALLOW" in Delivery.objects.get(state="failed").error


def test_nodes_lost_under_many_jobs_make_one_chat_message(receiver, turn):
    mock = receiver()
    services.add_channel("slack", mock.url, "ann")
    for number in range(100):
        stored_incident(f"job-{number}", kind="lost_node", nodes=[f"node-{number}"])
        if number == 50:
            turn()
    turn(2), turn(2), turn(60)
    (request,) = mock.requests
    assert "100 nodes" in request.json["text"]
    assert Delivery.objects.filter(state="sent").count() == 100


def test_a_node_that_is_slow_as_a_whole_makes_one_chat_message(receiver, turn):
    mock = receiver()
    services.add_channel("slack", mock.url, "ann")
    for rank in range(10):
        stored_incident(key=f"slow-{rank}", ranks=[rank], nodes=[f"node-{rank // 8}"])
    for _ in range(5):
        turn(2)
    whole, *single = (request.json["text"] for request in mock.requests)
    assert whole.startswith("Slow node in llama. Slow together, by up to 1.31x: ")
    assert "node-0" in whole
    assert [text.startswith("Slow device") for text in single] == [True, True]
    assert Delivery.objects.filter(state="sent").count() == 10


def test_alertmanager_is_reminded_until_the_resolution_is_old(receiver, turn):
    mock = receiver()
    services.add_channel("alertmanager", mock.url, "ann")
    row = stored_incident()
    turn(), turn(30), turn(30)
    incidents.close(row, timezone.now(), "Over.")
    for _ in range(10):
        turn(60)
    assert ["endsAt" in request.json[0] for request in mock.requests] == [False] * 2 + [True] * 6


def test_old_entries_leave_the_log(receiver, turn):
    services.add_channel("slack", receiver().url, "ann")
    row = stored_incident()
    turn()
    Channel.objects.update(enabled=False)
    incidents.close(row, timezone.now(), "Over.")
    turn(1)
    stage.prune(timezone.now() + outbox.GIVE_UP_AFTER)
    assert list(Delivery.objects.order_by("pk").values_list("state")) == [("sent",), ("failed",)]
    stage.prune(timezone.now() + stage.LOG_KEPT_FOR * 2)
    assert not Delivery.objects.exists()
