"""A token bucket."""

BURST_S = 10  # a sender that has been quiet may use this many seconds' allowance at once


class RateLimit:
    def __init__(self, per_s: float) -> None:
        self._per_s = per_s
        self._used = 0.0
        self._at_s = 0.0

    def allows(self, now_s: float) -> bool:
        """Count one more event, unless it is over the limit."""
        self._used = max(0.0, self._used - (now_s - self._at_s) * self._per_s)
        self._at_s = now_s
        if self._used + 1 > self._per_s * BURST_S:
            return False
        self._used += 1
        return True
