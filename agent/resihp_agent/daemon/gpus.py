"""GPU clocks, heat and throttling from NVML.

A hung GPU hangs its driver calls, so each GPU is read by a thread of its own. The daemon only
looks at the last readings, and reports how old they are.
"""

import logging
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import msgspec

from resihp_agent.protocol.frames import GpuHealth

READ_EVERY_S = 2.0
# NVML's clock event reasons, but for "idle", which is no throttling.
THROTTLE_REASONS = {
    0x02: "application_clocks",
    0x04: "sw_power_cap",
    0x08: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake",
    0x100: "display_clocks",
}

log = logging.getLogger(__name__)


class _Reading(NamedTuple):
    health: GpuHealth
    pids: frozenset[int]
    taken: float


class GpuMonitor:
    def __init__(self) -> None:
        self.problem: str | None = None  # why there is nothing to read
        self.count = 0
        self.discovered = threading.Event()
        self._readings: dict[int, _Reading] = {}
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._discover, name="resihp-nvml", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def health(self, uuid: str | None, pid: int) -> GpuHealth | None:
        """Of the GPU that a rank named, or else of the only one that its process uses."""
        readings = list(self._readings.values())
        if uuid is not None:
            found = [reading for reading in readings if reading.health.uuid == uuid]
        else:
            found = [reading for reading in readings if pid in reading.pids]
        if len(found) != 1:
            return GpuHealth(uuid=uuid) if uuid else None
        return msgspec.structs.replace(found[0].health, age_s=time.monotonic() - found[0].taken)

    def _discover(self) -> None:
        try:
            nvml = import_module("pynvml")
            nvml.nvmlInit()
            self.count = nvml.nvmlDeviceGetCount()
        except Exception as error:  # no package, no driver, or the two do not match
            self.problem = str(error)
            log.info("GPU health is not reported: %s", error)
        self.discovered.set()
        for index in range(self.count):
            threading.Thread(target=self._watch, args=(nvml, index), daemon=True).start()

    def _watch(self, nvml: Any, index: int) -> None:
        while not self._stopped.is_set():
            try:
                self._readings[index] = _read(nvml, index)
            except nvml.NVMLError as error:  # off the bus: its last reading stays, and ages
                log.debug("cannot read GPU %d: %s", index, error)
            self._stopped.wait(READ_EVERY_S)


def _read(nvml: Any, index: int) -> _Reading:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)

    def optional(query: Callable[..., Any], *arguments: int) -> Any:
        try:
            return query(handle, *arguments)
        except nvml.NVMLError:  # not every GPU and driver supports every query
            return None

    reasons = optional(nvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
    power_mw = optional(nvml.nvmlDeviceGetPowerUsage)
    health = GpuHealth(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        index=index,
        name=optional(nvml.nvmlDeviceGetName),
        clock_mhz=optional(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
        max_clock_mhz=optional(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM),
        temperature_c=optional(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
        power_w=None if power_mw is None else power_mw / 1_000,
        throttle_reasons=tuple(name for bit, name in THROTTLE_REASONS.items() if reasons & bit),
    )
    processes = optional(nvml.nvmlDeviceGetComputeRunningProcesses) or ()
    return _Reading(health, frozenset(process.pid for process in processes), time.monotonic())
