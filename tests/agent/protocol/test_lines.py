import io
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resihp_agent.protocol.blocks import pack_steps
from resihp_agent.protocol.limits import MAX_LINE_BYTES
from resihp_agent.protocol.lines import RecordError, read_records
from resihp_agent.protocol.records import StepRecord
from tests.support.sockets import step

STEP = step(node="n", micro_batches=[{"lengths": [4, 2], "forward_s": 0.1}], links=[])
JOB = {"type": "job", "job": "job", "tp": 2, "pp": 2, "dp": 2, "layers": [1, 1], "model": {}}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def read(text):
    return list(read_records(io.BytesIO(text)))


def line(record):
    return json.dumps(record).encode()


def test_a_byte_order_mark_crlf_and_blank_lines_are_accepted():
    records = read(b"\xef\xbb\xbf" + line(JOB) + b"\r\n\r\n  \n" + line(STEP))
    assert [number for number, _ in records] == [1, 4]


@pytest.mark.parametrize(
    ("text", "field", "words"),
    [
        (line(step(step_s=0)), "step_s", "> 0"),
        (line(step(step_s=float("nan"))), "step_s", "> 0"),
        (line(step(step_s=float("inf"))), "step_s", "<="),
        (line(step(rank=True)), "rank", "int"),
        (line(step(rank=10**30)), "rank", ""),
        (line(step(job="a\x00b")), "job", "control"),
        (line(step(job="a\n")), "job", "control"),
        (line(step(job="\ud800", extra=float("nan"))), None, "UTF-8"),
        (line(step(micro_batches=[{"forward_s": -1}])), "micro_batches[0].forward_s", ">= 0"),
        (line({"type": "step", "job": "j", "step": 1, "rank": 0}), "step_s", "required"),
        (line({"job": "j"}), "type", "required"),
        (line({"type": "other"}), "type", "one of"),
        (line(JOB | {"dp": 262_144}), "dp", "limit"),
        (b'{"type":"step","job":"\xff"}', None, "UTF-8"),
        (b'{"type":"step","x":' + b"[" * 100_000, None, "nested"),
        (b'{"type":"step"', None, "truncated"),
        (b"[]", None, "object"),
        (b" " * (MAX_LINE_BYTES + 1), None, "longer"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_record_is_named_by_line_and_field(text, field, words):
    with pytest.raises(RecordError) as caught:
        read(line(STEP) + b"\n\n" + text)
    assert (caught.value.line, caught.value.field) == (3, field)
    assert words in caught.value.detail


def check_read_or_refused(text):
    try:
        records = [record for _, record in read(text)]
    except RecordError as error:
        assert error.line >= 1
        assert str(error).encode()
    else:
        packed = pack_steps(record for record in records if isinstance(record, StepRecord))
        assert msgspec.msgpack.encode([records, packed])


@settings(max_examples=300)
@given(st.sampled_from([(record, field) for record in (STEP, JOB) for field in record]), JSON, JSON)
def test_any_value_in_any_field_is_read_or_refused(place, value, extra):
    record, field = place
    check_read_or_refused(line(record | {field: value, "extra": extra}))


@settings(max_examples=300)
@given(st.integers(0, len(line(STEP))), st.integers(0, 5), st.binary(max_size=5))
def test_any_damage_to_a_line_is_read_or_refused(at, cut, patch):
    check_read_or_refused(line(STEP)[:at] + patch + line(STEP)[at + cut :])
