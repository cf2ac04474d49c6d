"""Makes a process behave like a slow, dedicated device when processes outnumber cores.

Unpaced, a waiting rank gives its core to the others, so stragglers and pipeline bubbles hardly
show. This is for drills and examples; figures measured with it are labelled as paced.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Pacer:
    """Holds a thread to `share` of a core. Lowering `share` is a fault; None turns pacing off."""

    def __init__(self, share: float | None) -> None:
        if share is not None and not 0 < share <= 1:
            raise ValueError(f"the share of a core must be above 0 and at most 1, not {share}")
        self.share = share
        self._thread = threading.local()

    def begin(self) -> None:
        """Start counting afresh on this thread. Call it after every wait for another rank."""
        self._thread.began = (time.perf_counter(), time.thread_time())

    def settle(self) -> None:
        """Stretch the time since `begin` to its CPU time over the share, and begin again.

        Sleeping up to a deadline absorbs any time spent waiting for a core, so other load on the
        machine does not show while the thread can still get its share.
        """
        if self.share is not None and hasattr(self._thread, "began"):
            began, cpu_began = self._thread.began
            deadline = began + (time.thread_time() - cpu_began) / self.share
            time.sleep(max(0.0, deadline - time.perf_counter()))
        self.begin()

    @contextmanager
    def paced(self) -> Iterator[None]:
        self.begin()
        yield
        self.settle()
