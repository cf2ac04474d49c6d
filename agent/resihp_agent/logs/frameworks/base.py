import re
from collections.abc import Iterator
from typing import Protocol

from resihp_agent.logs.events import Event
from resihp_agent.logs.values import parse_moment

# Something must follow a number, or it may be the start of a longer one on a half-written line.
NUMBER = r"(\d{1,15}(?:\.\d{0,20})?(?:[eE][+-]?\d{1,2})?)(?=[^\d.eE]|\.\s)"
COUNT = r"(\d{1,15})(?=\D)"

_MOMENT = re.compile(r"(?:\d{4}-\d\d-\d\d[ T])?(?<![\d:])\d\d:\d\d:\d\d(?:[.,]\d{1,9})?")
_SPEAKER = re.compile(r"^\s*(\d{1,6}):(?!\d\d:)|\[(?:[a-zA-Z]+ ?|\d+,)(\d{1,6})\](?:<\w+>)?:")
_LABELS = re.compile(rf"^(?: *(?:{_SPEAKER.pattern})){{1,3}}")


class Parser(Protocol):
    @property
    def keywords(self) -> tuple[str, ...]:
        """A line that has none of these is not parsed. Most lines are like that."""

    def parse(self, line: str) -> Iterator[Event]: ...


def clock_before(line: str, end: int) -> float | None:
    """The last time before `end`. Any earlier one was added by a launcher or a log collector."""
    moments = _MOMENT.findall(line, 0, end)
    return parse_moment(moments[-1]) if moments else None


def without_labels(line: str) -> str:
    return _LABELS.sub("", line)


def speaker_of(line: str) -> str | None:
    """The labels that srun, torchrun and mpirun put before a rank's lines."""
    labels = [task or rank for task, rank in _SPEAKER.findall(line[:80])]
    return "/".join(labels) or None
