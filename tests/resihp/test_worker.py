from datetime import timedelta

import pytest
from django.db.models import F
from prometheus_client.parser import text_string_to_metric_families

import detection.stage
from cluster.models import Job, Pulse
from cluster.pulses import WORKER_STALL
from resihp.worker import Worker
from tests.support.incidents import push, slow_rank, steps
from tests.support.server import wait_for

pytestmark = pytest.mark.django_db(transaction=True)
NAME = 'a "quoted" \\ name'


def push_job(name, **options):
    push([{"type": "job", "job": name, "tp": 1, "pp": 1, "dp": 4}])
    push(steps(range(35), job=name, **options))
    return Job.objects.get(name=name)


def work_until(condition):
    worker = Worker()
    wait_for(lambda: worker.work(set()) is False and condition(), every_s=0.05)


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, s.labels.get("training_job")): s.value for f in families for s in f.samples}


def test_one_job_that_fails_stops_no_other(monkeypatch, caplog):
    good, _ = push_job("good", slow=slow_rank(1, 20)), push_job("bad")
    advance = detection.stage.advance

    def advance_or_fail(job, *rest):
        if job.name == "bad":
            raise ZeroDivisionError
        return advance(job, *rest)

    monkeypatch.setattr(detection.stage, "advance", advance_or_fail)
    work_until(good.incidents.exists)
    assert [(entry.job, entry.exc_info[0]) for entry in caplog.records] == [
        ("bad", ZeroDivisionError)
    ]


def test_the_worker_prunes_what_has_been_judged(settings):
    settings.RAW_GB = 1e-6
    job = push_job("long", slow=slow_rank(1, 20))
    work_until(lambda: job.step_rows.count() <= 5)
    assert job.summaries.count() == 35
    assert job.incidents.get().incident.evidence.measure


def test_healthz_fails_when_the_worker_stalls(client):
    assert client.get("/healthz").status_code == 503
    Worker()
    assert client.get("/healthz").json() == {"status": "ok"}
    Pulse.objects.update(at=F("at") - WORKER_STALL - timedelta(seconds=1))
    answer = client.get("/healthz")
    assert (answer.status_code, "No worker has made progress" in answer.text) == (503, True)


def test_metrics_show_the_backlog_to_all_and_jobs_to_a_viewer(api):
    job, viewer = push_job(NAME, slow=slow_rank(1, 20)), api("viewer")
    assert metrics(api(None))["resihp_backlog_steps", None] == 35
    assert "quoted" not in api(None).get("/metrics").text
    assert api("agent").get("/metrics").status_code == 403

    work_until(lambda: job.summaries.count() == 35)
    shown = metrics(viewer)
    assert shown["resihp_backlog_steps", None] == 0
    assert shown["resihp_job_records_total", NAME] == 140
    assert shown["resihp_job_open_incidents", NAME] == 1
    assert 0.5 < shown["resihp_job_throughput_ratio", NAME] < 0.9
