from datetime import UTC, datetime, timedelta

import pytest

from cluster.models import Pulse
from cluster.pulses import HANDOVER, Pulser, listening_since

pytestmark = pytest.mark.django_db


def at(seconds):
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def listener(*seconds):
    pulser = Pulser(Pulse.Kind.LISTENER)
    for second in seconds:
        pulser.beat(at(second))
    return pulser


def test_silence_counts_only_since_the_last_break():
    pulser = listener(0, 1, 2)
    assert listening_since(at(3)) == at(0)
    assert listening_since(at(60)) == at(60)
    pulser.beat(at(61))
    pulser.beat(at(62))
    assert listening_since(at(62)) == at(61)
    pulser.beat(at(63), steady=False)
    assert listening_since(at(64)) == at(63)


def test_the_agents_of_a_dead_listener_get_time_to_move():
    listener(*range(0, 40, 2))
    listener(0, 2, 4)
    assert listening_since(at(9)) == at(9)
    assert listening_since(at(38)) == at(4) + HANDOVER
