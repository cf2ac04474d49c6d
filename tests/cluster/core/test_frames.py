import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.core.frames import SealedBatch, open_batch, read_frame
from resihp_agent.protocol.frames import Batch
from resihp_agent.protocol.lines import RecordError
from tests.support.sockets import blocks, step

JOB = {"type": "job", "job": "job", "tp": 2, "pp": 2, "layers": [1, 1]}


def batch(*records):
    return msgspec.msgpack.encode(Batch(sequence=1, records=list(records)))


def read(data, only_job=""):
    frame = read_frame(data)
    return open_batch(frame, only_job) if isinstance(frame, SealedBatch) else frame


def test_step_records_are_packed_as_blocks():
    assert read(batch(step(rank=0), step(rank=1))) == blocks(step(rank=0), step(rank=1))


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (step(step_s=float("nan")), "step_s"),
        (step(micro_batches=[{"lengths": [1, -1]}]), "micro_batches[0].lengths[1]"),
        (step(micro_batches=[{}] * 8_193), "micro_batches"),
        (step(job="another"), "job"),
        (step(padding="x" * 2**22), None),
        (JOB | {"layers": [1, 1, 1]}, "layers"),
        ({"type": "shell"}, "type"),
    ],
)
def test_a_bad_record_is_named_by_position_and_field(bad, field):
    with pytest.raises(RecordError) as caught:
        read(batch(step(), bad), only_job="job")
    assert (caught.value.line, caught.value.field) == (2, field)


def test_deep_nesting_is_refused():
    data = batch("here").replace(msgspec.msgpack.encode("here"), b"\x91" * 100_000 + b"\x00")
    with pytest.raises(RecordError, match="nested too deeply"):
        read(data)


@settings(max_examples=500)
@given(st.data())
def test_a_damaged_frame_is_read_or_refused_with_a_reason(data):
    whole = batch(JOB, step(micro_batches=[{"lengths": [3]}]), *blocks(step(rank=1)))
    at = data.draw(st.integers(0, len(whole)))
    damaged = (
        whole[:at] + data.draw(st.binary(max_size=4)) + whole[at + data.draw(st.integers(0, 4)) :]
    )
    try:
        assert msgspec.msgpack.encode(read(damaged))
    except RecordError as error:
        assert error.detail.encode()
