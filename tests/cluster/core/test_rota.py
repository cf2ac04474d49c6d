from cluster.core.rota import BUSY_EVERY_S, BUSY_FOR_S, QUIET_EVERY_S, Rota


def quiet_rota(*jobs):
    rota = Rota()
    rota.assign(set(jobs), 0)
    for job in jobs:
        rota.served(job, 100)
    return rota


def test_a_quiet_job_waits_until_it_changes():
    rota = quiet_rota(1, 2)
    assert rota.due(101) == []
    rota.touch([2, None, 99], 101)
    assert rota.due(101) == [2]
    assert rota.due(100 + QUIET_EVERY_S) == [2, 1]


def test_a_job_is_looked_at_often_for_a_while_after_a_change():
    rota = quiet_rota(1)
    rota.touch([1], 100)
    rota.served(1, 101)
    assert rota.due(101 + BUSY_EVERY_S) == [1]
    rota.served(1, 100 + BUSY_FOR_S)
    assert rota.due(100 + BUSY_FOR_S + BUSY_EVERY_S) == []


def test_a_job_that_keeps_changing_does_not_starve_another():
    rota = quiet_rota(1, 2)
    rota.touch([1, 2], 101)
    rota.served(1, 102)
    rota.touch([1, 2], 102)
    assert rota.due(102) == [2, 1]


def test_assigning_reports_lost_jobs_and_makes_new_ones_due():
    rota = quiet_rota(1, 2)
    assert rota.assign({2, 3}, 101) == {1}
    assert rota.due(101) == [3]
