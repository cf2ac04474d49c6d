"""The progress bars of Hugging Face's Trainer, and of other loops that use tqdm.

The bar's rate is a moving average, which would smear one save over many steps. So its elapsed
time is read instead.
"""

import re
from collections.abc import Iterator

from resihp_agent.logs.events import Event, Pause, Sighting, Start, Vouch
from resihp_agent.logs.values import parse_seconds

_BAR = re.compile(
    r"(?<!\d)\d{1,3}%\|[^|]{0,600}\| *(\d{1,12})/(\d{1,12}) \[(\d{1,6}(?::\d\d){1,2})<[^,]{1,20}, +"
    r"[\d.?]{1,12} ?(?:(?:it|step|batch)/s|s/(?:it|step|batch))"
)
_TITLE = re.compile(r"([^\W\d][^:\[\]<>]{0,80}): +$")
_TRAINING = re.compile(
    r"(?i)(train(ing)?|steps?|iter\w*|(train\w* )?epoch:? ?(?P<epoch>\d{1,9})?)\b"
)
_MARKERS: dict[str, Event] = {
    "***** Running training": Start(),
    "***** Running Evaluation": Pause("evaluation_s"),
    "'eval_runtime'": Pause("evaluation_s"),
}


class HuggingFace:
    keywords = ("%|", "{'loss'", *_MARKERS)

    def __init__(self) -> None:
        self._total: int | None = None  # tells the training bar from the evaluation's
        self._may_change = True
        self._other_bar: tuple[int, int] | None = None  # total and progress, if it came last
        self._other_bar_at_loss: tuple[int, int] | None = None
        self._epoch = 0
        self._earlier_epochs_s = self._clock_s = 0.0

    def parse(self, line: str) -> Iterator[Event]:
        if "%|" in line:
            for bar in _BAR.finditer(line):
                yield from self._parse_bar(bar, line[max(0, bar.start() - 100) : bar.start()])
        if "{'loss'" in line:
            yield from self._parse_loss()
        self._may_change |= "***** Running training" in line
        yield from (event for marker, event in _MARKERS.items() if marker in line)

    def _parse_loss(self) -> Iterator[Event]:
        """A bar that advances between two losses is the training's, as after a crash."""
        before, now = self._other_bar_at_loss, self._other_bar
        if before and now and before[0] == now[0] and before[1] < now[1]:
            self._total = now[0]
        self._other_bar_at_loss = now
        if self._total is not None:
            yield Vouch(f"bar of {self._total}")

    def _parse_bar(self, bar: re.Match[str], before: str) -> Iterator[Event]:
        done, total = int(bar[1]), int(bar[2])
        title = _TITLE.search(before)
        training = _TRAINING.match(title[1]) if title else None
        if title and not training and not _is_host(title[1]):
            return
        if self._may_change or (training and total > (self._total or 0)):
            self._total = total
        if total != self._total:
            self._other_bar = (total, done)
            yield Pause("evaluation_s")
            return
        self._other_bar = self._other_bar_at_loss = None
        self._may_change = done == total and not training
        if training:
            yield Vouch(f"bar of {total}")
        epoch = int(training["epoch"] or 0) if training else 0
        if epoch != self._epoch:
            self._earlier_epochs_s = self._clock_s if epoch > self._epoch else 0.0
            self._epoch = epoch
        if done:
            self._clock_s = self._earlier_epochs_s + parse_seconds(bar[3])
            yield Sighting(
                step=epoch * total + done,
                clock_s=self._clock_s,
                since_start=True,
                source=f"bar of {total}",
                preference=3,
            )


def _is_host(title: str) -> bool:
    """pdsh, which DeepSpeed launches with, starts each line with a host's name and a colon."""
    return bool(re.fullmatch(r"[a-z][\w.-]*\d[\w.-]*", title))
