from types import SimpleNamespace

import pytest

from resihp_agent import pacing


@pytest.mark.parametrize(("waited_s", "slept_s"), [(0, 0.9), (0.5, 0.4), (2, 0)])
def test_waiting_for_a_core_comes_out_of_the_sleep(monkeypatch, waited_s, slept_s):
    sleeps, wall, cpu = [], iter([0, 0.1 + waited_s, 9]), iter([0, 0.1, 9])
    clock = SimpleNamespace(perf_counter=wall.__next__, thread_time=cpu.__next__)
    clock.sleep = sleeps.append
    monkeypatch.setattr(pacing, "time", clock)
    with pacing.Pacer(0.1).paced():
        pass
    assert sleeps == [pytest.approx(slept_s)]


def test_a_share_is_part_of_one_core():
    with pytest.raises(ValueError, match="at most 1"):
        pacing.Pacer(1.5)
