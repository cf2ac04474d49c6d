"""One line for each log record: JSON for machines, or text for a terminal."""

import json
import logging
from datetime import UTC, datetime

CONTEXT = ("job", "node")  # what callers may pass as `extra`


class LineFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        context = {key: getattr(record, key) for key in CONTEXT if hasattr(record, key)}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            entry = {"at": at, "level": level, "logger": record.name, "message": message, **context}
            return json.dumps(entry | ({"traceback": trace} if trace else {}), default=str)
        line = " ".join([at, level, message, *(f"{k}={v!r}" for k, v in context.items())])
        return "\n".join(map(_printable, [line, *trace.splitlines()]))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
