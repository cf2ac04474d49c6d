"""A training log: offers each line to the parsers, and keeps to the best source of step times."""

from collections import Counter

from resihp_agent.logs.events import Event, Sighting
from resihp_agent.logs.frameworks.base import Parser
from resihp_agent.logs.frameworks.deepspeed import DeepSpeed
from resihp_agent.logs.frameworks.huggingface import HuggingFace
from resihp_agent.logs.frameworks.megatron import Megatron
from resihp_agent.logs.frameworks.nemo import Nemo
from resihp_agent.logs.frameworks.plain import PlainLoop
from resihp_agent.logs.frameworks.torchtitan import Torchtitan
from resihp_agent.logs.series import Series
from resihp_agent.protocol.records import Record

MAX_PARSED_CHARS = 16_384
_SIGHTINGS_TO_SETTLE = 200  # of a lesser source, before we stop waiting for a better one
_FEWEST_SIGHTINGS = 8  # that will do for a file that is still being written
_MAX_HELD = 10_000


class TextLog:
    def __init__(self, job: str) -> None:
        parsers: list[Parser] = [
            Megatron(),
            Torchtitan(),
            DeepSpeed(),
            Nemo(),
            HuggingFace(),
            PlainLoop(),
        ]
        self._keywords = [(word, parser) for parser in parsers for word in parser.keywords]
        self._series = Series(job)
        self._preference: int | None = None
        self._held: list[Event] = []
        self._sources: Counter[tuple[int, str]] = Counter()

    @property
    def has_steps(self) -> bool:
        return self._preference is not None or bool(self._sources)

    def feed(self, line: str, number: int) -> list[Record]:
        line = line[:MAX_PARSED_CHARS]
        records: list[Record] = []
        for parser in dict.fromkeys([parser for word, parser in self._keywords if word in line]):
            for event in parser.parse(line):
                records += self._hold(event) if self._preference is None else self._pass(event)
        return records

    def settle(self) -> list[Record]:
        return self._choose() if self._sources.total() >= _FEWEST_SIGHTINGS else []

    def _choose(self) -> list[Record]:
        """Choose among the sources seen so far."""
        if not self._sources:
            return []
        best = min(self._sources, key=lambda source: (source[0], -self._sources[source]))
        held, self._held, self._preference = self._held, [], best[0]
        self._sources.clear()
        kept = [e for e in held if not isinstance(e, Sighting) or (e.preference, e.source) == best]
        return [record for event in kept for record in self._series.take(event)]

    def finish(self) -> list[Record]:
        return self._choose() + self._series.flush()

    def _hold(self, event: Event) -> list[Record]:
        if not self._sources and not isinstance(event, Sighting):
            return self._series.take(event)
        self._held.append(event)
        if isinstance(event, Sighting):
            self._sources[event.preference, event.source] += 1
            if event.preference == 0 or self._sources.total() >= _SIGHTINGS_TO_SETTLE:
                return self._choose()
        return self._choose() if len(self._held) >= _MAX_HELD else []

    def _pass(self, event: Event) -> list[Record]:
        if isinstance(event, Sighting) and self._preference is not None:
            if event.preference > self._preference:
                return []
            self._preference = event.preference
        return self._series.take(event)
