from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import OperationalError, connection, connections

from cluster.leases import Leases
from cluster.models import Job
from tests.support.server import wait_for


class Session:
    """A worker's leases, on a thread and so a connection of their own."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        self.leases = self.call(Leases)

    def call(self, work):
        return self._thread.submit(work).result()

    def refresh(self):
        return self.call(self.leases.refresh)

    def end(self):
        self.call(connections.close_all)


@pytest.fixture
def workers(transactional_db):
    if connection.vendor != "postgresql":
        pytest.skip("SQLite has one worker")
    sessions = [Session(), Session()]
    yield sessions
    for session in sessions:
        session.end()


def test_workers_share_the_jobs_and_take_over_from_one_that_dies(workers):
    first, second = workers
    jobs = {Job.objects.create(name=f"job-{number}").pk for number in range(5)}
    mine, theirs = wait_for(lambda: (held := [w.refresh() for w in workers])[1] and held)
    assert (mine | theirs, mine & theirs) == (jobs, set())
    assert (first.leases.leads, second.leases.leads) == (True, False)

    first.end()
    wait_for(lambda: second.refresh() == jobs and second.leases.leads)


def test_a_worker_that_has_reconnected_knows_that_it_holds_nothing(workers):
    worker = workers[0]
    worker.end()
    worker.call(Job.objects.count)
    with pytest.raises(OperationalError, match="session has ended"):
        worker.refresh()
