"""Marks moments on the device that does the work, and tells later how far apart they were."""

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

MAX_UNREAD = 64  # series of events that the GPU has not reached

OnRead = Callable[[list[float]], None]


class Clock(Protocol):
    device: str

    def stamp(self) -> Any:
        """Now, or None if that cannot be marked."""

    def read(self, stamps: Sequence[Any], on_read: OnRead) -> None:
        """Pass on the seconds between neighbouring stamps, now or from a later `poll`."""

    def poll(self) -> None: ...


class HostClock:
    device = "cpu"
    stamp = staticmethod(time.perf_counter)

    def read(self, stamps: Sequence[float], on_read: OnRead) -> None:
        on_read([end - start for start, end in pairwise(stamps)])

    def poll(self) -> None:
        pass


class CudaClock:
    """CUDA events, read once the GPU has passed them.

    They are read on the training thread, because a query from another thread would spoil a graph
    that is being captured.
    """

    def __init__(self, cuda: Any) -> None:
        self.device = f"cuda:{cuda.current_device()}"
        self._cuda = cuda
        self._spare: list[Any] = []
        self._unread: deque[tuple[Sequence[Any], OnRead]] = deque(maxlen=MAX_UNREAD)

    def stamp(self) -> Any:
        if self._cuda.is_current_stream_capturing():
            return None
        if self._unread:
            self.poll()
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record()
        return event

    def read(self, stamps: Sequence[Any], on_read: OnRead) -> None:
        self._unread.append((stamps, on_read))
        self.poll()

    def poll(self) -> None:
        while self._unread and not self._cuda.is_current_stream_capturing():
            events, on_read = self._unread[0]
            # All of them, as they may lie on different streams.
            if not all(event.query() for event in reversed(events)):
                return
            self._unread.popleft()
            on_read([max(0.0, start.elapsed_time(end) / 1_000) for start, end in pairwise(events)])
            self._spare += events[:-1]  # the last one also opens the next step


def choose_clock() -> tuple[Clock, str | None]:
    """The clock for this process, and the UUID of its GPU as NVML spells it."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return HostClock(), None
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return CudaClock(torch.cuda), f"GPU-{properties.uuid}" if hasattr(properties, "uuid") else None
