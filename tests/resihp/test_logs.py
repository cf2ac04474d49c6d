import json
import logging

from resihp.logs import LineFormatter

FAILURE = (ValueError, ValueError("two\nlines"), None)
RECORD = logging.makeLogRecord(
    {"name": "a", "levelname": "ERROR", "msg": "%s failed", "args": ("x\n\x1b[2J",), "job": "llama"}
)


def test_json_is_one_line_with_its_context_and_traceback():
    record = logging.makeLogRecord(vars(RECORD) | {"exc_info": FAILURE})
    [line] = LineFormatter(as_json=True).format(record).splitlines()
    entry = json.loads(line)
    assert (entry["level"], entry["job"]) == ("error", "llama")
    assert entry["traceback"] == "ValueError: two\nlines"


def test_text_cannot_forge_a_line_or_steer_the_terminal():
    assert LineFormatter(as_json=False).format(RECORD).endswith("x\\n\\x1b[2J failed job='llama'")
