"""The part of a job's history that a page's address asks for."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cluster.errors import Invalid
from detection.history import Bound

PRESETS = {
    "15m": timedelta(minutes=15),
    "1h": timedelta(hours=1),
    "24h": timedelta(days=1),
    "7d": timedelta(days=7),
}
MAX_SAMPLE_DIGITS = 15


class TimeRange(NamedTuple):
    start: Bound
    end: Bound
    name: str  # a preset, "all" or "custom"


def parse_range(query: Mapping[str, object], latest: datetime) -> TimeRange:
    """`range=1h` counts back from `latest`. `from` and `to` are times or numbers of samples."""
    name = str(query.get("range") or "all")
    if name in PRESETS:
        return TimeRange(latest - PRESETS[name], None, name)
    if name != "all":
        raise Invalid(f"range must be one of: {', '.join(PRESETS)}, all.")
    start, end = (_bound(key, str(query.get(key, ""))) for key in ("from", "to"))
    return TimeRange(start, end, "all" if start is None and end is None else "custom")


def _bound(key: str, text: str) -> Bound:
    if not text:
        return None
    if text.isdecimal() and len(text) <= MAX_SAMPLE_DIGITS:
        return int(text)
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        example = "2026-01-31T09:00Z"
        raise Invalid(f"{key} must be a sample's number, or a time like {example}.") from None
