"""What a line of a log can say, whatever its format."""

from typing import Literal

from msgspec import Struct

PauseKind = Literal["checkpoint_s", "evaluation_s"]


class Sighting(Struct, kw_only=True, gc=False):
    """A step, with its duration or with a clock reading at its end."""

    step: int | None  # None where the log does not number its steps
    step_s: float | None = None
    clock_s: float | None = None
    since_start: bool = False  # the clock shows elapsed time, and starts again with the run
    throughput: float | None = None  # in any unit
    tokens: float | None = None
    speaker: str | None = None  # tells ranks apart where all of them print the same step
    node: str | None = None
    parts_s: dict[str, float] = {}  # by field of the step record
    source: str = ""  # tells apart progress bars, of which only some count training steps
    # Logs often show a step twice. Only the lowest number that a log has is read.
    preference: int = 0


class Pause(Struct):
    """The next step's time may include a save or an evaluation."""

    kind: PauseKind


class BackgroundSave(Struct):
    running: bool


class Start(Struct):
    """A run begins."""

    speaker: str | None = None


class Vouch(Struct):
    """This source follows the training itself, where others like it may follow other work."""

    source: str


class Layout(Struct):
    tp: int
    pp: int
    dp: int
    cp: int


Event = Sighting | Pause | BackgroundSave | Start | Vouch | Layout
