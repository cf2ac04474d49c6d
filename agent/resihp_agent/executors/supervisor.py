"""Keeps this node's torchrun in step with the job's latest launch."""

import logging
import time
from dataclasses import dataclass, field

from resihp_agent.executors.agreement import Agreement, Launch, NodeReport, SaveRequest
from resihp_agent.executors.launches import Recipe, again
from resihp_agent.executors.processes import Launcher

STOP_GRACE_S = 40.0  # torchrun gives its workers 30
_REPORT_EVERY_S = 5.0
_NOT_FOUND = 127

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Supervisor:
    node: str
    recipe: Recipe
    agreement: Agreement
    save_signal: int | None
    hold_s: float
    variables: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._launcher: Launcher | None = None
        self._signalled: SaveRequest | None = None
        self._reported: tuple[NodeReport | None, float] = (None, 0.0)
        self._failed_at: float | None = None
        self.launch = self._join()
        self._start()

    def _join(self) -> Launch:
        """A launch that this node has run before, or that has ended, is over."""
        self.agreement.publish(self.recipe.first_launch())
        latest = self.agreement.latest()
        assert latest is not None
        own = self.agreement.report_of(self.node, latest)
        if (own and self.node in latest.nodes) or self._head_status(latest) == 0:
            self.agreement.publish(again(latest, latest))
        return self.agreement.latest() or latest

    def tend(self) -> None:
        latest = self.agreement.latest()
        if latest and latest.number > self.launch.number:
            self.stop()
            self.launch = latest
            self._start()
        request = self.agreement.save_request(self.launch)
        if request and request.open and request != self._signalled and self._signal_workers():
            self._signalled = request
        report = self._report()
        if report != self._reported[0] or time.monotonic() > self._reported[1] + _REPORT_EVERY_S:
            self.agreement.report(report)
            self._reported = (report, time.monotonic())

    def exit_status(self) -> int | None:
        """None while the job runs, or may yet be relaunched."""
        active = self.node in self.launch.nodes
        status = self._report().status if active else self._head_status(self.launch)
        if status is None:
            return None
        if request := self.agreement.save_request(self.launch):
            abandoned = not (request.open and self.agreement.is_alive(request.driver))
            if abandoned and self.agreement.publish(again(self.launch, self.launch)):
                log.warning("the job stopped for a restart that failed; relaunching it unchanged")
            return None
        if self.agreement.latest() != self.launch:
            return None
        if status and self._failed_at is None:
            self._failed_at = time.monotonic()
            log.warning("the job failed (%d); waiting %g s for a restart", status, self.hold_s)
        if self._failed_at is not None and time.monotonic() < self._failed_at + self.hold_s:
            return None
        self.agreement.report(self._report())
        return status

    def stop(self) -> None:
        if self._launcher:
            self._launcher.stop(STOP_GRACE_S)

    def _start(self) -> None:
        self._launcher = self._failed_at = None
        if self.node not in self.launch.nodes:
            log.info("attempt %d runs without this node; standing by", self.launch.number)
            return
        command = self.recipe.command_line(self.launch)
        log.info("starting attempt %d on %d nodes", self.launch.number, len(self.launch.nodes))
        try:
            variables = self.variables | self.recipe.variables(self.launch, self.node)
            self._launcher = Launcher(command, variables)
        except OSError as error:
            log.error("cannot start the job: %s", error)

    def _signal_workers(self) -> bool:
        if self._launcher is None or self.save_signal is None:
            return False
        return self._launcher.signal_workers(self.save_signal)

    def _report(self) -> NodeReport:
        if self.node not in self.launch.nodes:
            return NodeReport(launch=self.launch.number)
        status = self._launcher.status if self._launcher else _NOT_FOUND
        return NodeReport(launch=self.launch.number, running=status is None, status=status)

    def _head_status(self, launch: Launch) -> int | None:
        report = self.agreement.report_of(launch.nodes[0], launch)
        return report.status if report else None
