"""Hand-written loops that print a step number and a duration with a telling name or a unit."""

import re
from collections.abc import Iterator

from resihp_agent.logs.events import Event, Sighting
from resihp_agent.logs.frameworks.base import COUNT, NUMBER, speaker_of

_IS = r"""["']? ?[:= ] {0,16}"""
_STEP = re.compile(rf"(?i)\b(?:global_step|step|iter|iteration){_IS}{COUNT}")
_DURATION = re.compile(
    r"(?i)\b(?:(?:step|iter|iteration)[ _]time(?:_(ms|s)| ?\((ms|s)\))?|(?P<bare>(?<=[,|] )time))"
    rf"{_IS}{NUMBER} ?(ms\b)?"
)


class PlainLoop:
    keywords = ("time",)

    def parse(self, line: str) -> Iterator[Event]:
        if "elapsed time per" in line or not (step := _STEP.search(line)):
            return
        found = _DURATION.search(line)
        # A bare "time" in seconds may be the time since the start.
        if found and (found[5] or not found["bare"]):
            in_ms = (found[1] or found[2] or found[5] or "").lower() == "ms"
            yield Sighting(
                step=int(step[1]),
                step_s=float(found[4]) / (1000 if in_ms else 1),
                speaker=speaker_of(line),
                preference=2,
            )
