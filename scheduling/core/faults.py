"""What is wrong with a job's hardware, and when a change in that is worth planning for."""

from typing import Literal

from msgspec import Struct

MATERIAL_CHANGE = 1.2  # a smaller move in an estimate is noise, and replanning for it would flap
FIRST_HOLD_S = 15.0
LONGEST_HOLD_S = 3_600.0


class SlowLink(Struct, frozen=True):
    ends: tuple[int, int]
    slowdown: float


class Faults(Struct, frozen=True):
    speeds: dict[int, float] = {}  # of the devices that are not healthy; 0 is dead
    links: tuple[SlowLink, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.speeds or self.links)

    @property
    def dead(self) -> set[int]:
        return {device for device, speed in self.speeds.items() if speed == 0}

    def health(self) -> dict[int | tuple[int, int], float]:
        """Devices and links alike, each as a share of its healthy speed."""
        health: dict[int | tuple[int, int], float] = {
            link.ends: 1 / link.slowdown for link in self.links
        }
        health.update(self.speeds.items())
        return health


def compare(planned_for: Faults, now: Faults) -> Literal["worse", "better", "same"]:
    before, after = planned_for.health(), now.health()
    if _worsened(before, after):
        return "worse"
    return "better" if _worsened(after, before) else "same"


def _worsened(
    before: dict[int | tuple[int, int], float], after: dict[int | tuple[int, int], float]
) -> bool:
    return any(
        part not in before or speed * MATERIAL_CHANGE < before[part]
        for part, speed in after.items()
    )


def hold_s(recent_tries: int) -> float:
    """How long to leave a job alone after a change. It doubles with each recent one."""
    return min(FIRST_HOLD_S * 2.0 ** min(max(recent_tries - 1, 0), 16), LONGEST_HOLD_S)
