"""The Slurm executor: drain, checkpoint, requeue, exclude, release.

It runs outside the job, since a requeue ends every process inside it.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from resihp_agent.atomic import write_atomically
from resihp_agent.executors.checkpoints import Checkpoint, Checkpoints
from resihp_agent.executors.layout import NodeShape, RestartError, describe, known_nodes
from resihp_agent.executors.scontrol import SlurmJob, hostnames, is_drained, show_job, slurm
from resihp_agent.executors.slurm_steps import Steps, plan_steps
from resihp_agent.executors.waiting import POLL_S, Inbox, Waiter
from resihp_agent.protocol.commands import Restart

SLURM_POLL_S = 2.0
IDLE_CHECK_S = 60.0
SIGNALLED_CHECK_S = 10.0
REQUEUE_TIMEOUT_S = 600.0  # a node that does not answer keeps a job completing for minutes

log = logging.getLogger(__name__)
Undo = list[Callable[[], object]]


@dataclass(kw_only=True)
class SlurmExecutor:
    job_id: str
    inbox: Inbox
    checkpoints: Checkpoints
    shape: NodeShape
    layout_file: Path
    save_signal: int | None
    queue_timeout_s: float
    settle_s: float
    drain: bool
    dry_run: bool
    _signalled_run: int | None = None  # its restart count; it may yet save and exit, too late

    def run(self) -> int:
        """Until Slurm has forgotten the job, after which it cannot be requeued."""
        checked_at = time.monotonic()
        while True:
            if command := self.inbox.take():
                try:
                    self.inbox.answer(command, "applied", self._apply(command))
                except RestartError as error:
                    self.inbox.answer(command, "failed", f"{error} {self._whereabouts()}")
            pause_s = IDLE_CHECK_S if self._signalled_run is None else SIGNALLED_CHECK_S
            if time.monotonic() > checked_at + pause_s:
                checked_at = time.monotonic()
                try:
                    self._revive()
                except RestartError as error:
                    if "Invalid job id" in str(error):
                        return 0
                    log.warning("%s", error)
            time.sleep(POLL_S)

    def _apply(self, command: Restart) -> str:
        job = show_job(self.job_id)
        steps = self._plan(command, job)
        if job.restarts > command.attempt and job.state == "RUNNING":
            if steps.layout != self._layout():
                raise RestartError("The job has been requeued since this was proposed.")
            return "The job is running again."  # a command comes again when this program restarts
        if self.dry_run:
            raise RestartError(f"Dry run, so nothing was done. It would run: {steps}.")
        waiter = Waiter(self.inbox, command, lambda: time.sleep(SLURM_POLL_S - POLL_S))
        undo: Undo = []
        try:
            checkpoint = self._prepare(command, job, steps, waiter, undo)
            self._requeue(steps, waiter, undo)
        except (RestartError, OSError) as error:
            raise RestartError(f"{error}{self._recover(undo)}") from None
        resumed = f"from step {checkpoint.step} as {describe(command)}"
        self.inbox.answer(command, "progress", f"Requeued to resume {resumed}. Waiting for nodes.")
        if not self._lasts(waiter):
            outcome = f"Step {checkpoint.step} is safe to resume from."
            if command.checkpoint:
                undo.append(partial(self._hold, steps, waiter))
                outcome = "It is requeued as it was before." + self._recover(undo)
            raise RestartError(f"The relaunched job failed. {outcome}")
        return f"Slurm job {self.job_id} resumed {resumed}."

    def _plan(self, command: Restart, job: SlurmJob) -> Steps:
        already = hostnames(job.excluded)
        nodes = known_nodes(command.exclude_nodes, {*hostnames(job.nodes), *already})
        return plan_steps(
            job,
            command,
            node_count=self.shape.nodes_for(command),
            exclude=list(dict.fromkeys(already + nodes)),
            drain=[node for node in nodes if self.drain and not is_drained(node)],
            signal=self.save_signal if command.checkpoint and job.state == "RUNNING" else None,
        )

    def _prepare(
        self, command: Restart, job: SlurmJob, steps: Steps, waiter: Waiter, undo: Undo
    ) -> Checkpoint:
        if job.state == "CANCELLED":
            raise RestartError("Someone has cancelled the job.")
        for drain, resume in steps.drain:
            slurm(*drain)
            undo.append(partial(slurm, *resume))
        if not command.checkpoint or job.state != "RUNNING":
            return self.checkpoints.existing()

        def ask() -> None:
            self.inbox.answer(command, "progress", "Waiting for the job to save a checkpoint.")
            if steps.signal:
                self._signalled_run = job.restarts
                slurm(*steps.signal)

        return self.checkpoints.fresh(ask, lambda: not show_job(self.job_id).is_over, waiter)

    def _requeue(self, steps: Steps, waiter: Waiter, undo: Undo) -> None:
        undo.append(partial(write_atomically, self.layout_file, self._layout()))
        write_atomically(self.layout_file, steps.layout)
        undo.insert(0, partial(self._release_if_held, steps))
        self._hold(steps, waiter)
        undo.append(partial(slurm, *steps.revert))  # a refused update may have been done in part
        slurm(*steps.update)
        slurm(*steps.release)

    def _hold(self, steps: Steps, waiter: Waiter) -> None:
        """Only a pending job's nodes can be changed."""

        def pending() -> bool:
            return show_job(self.job_id).state == "PENDING"

        if not pending():
            slurm(*steps.hold)
            waiter.until(pending, REQUEUE_TIMEOUT_S, "The job did not leave its nodes")

    def _release_if_held(self, steps: Steps) -> None:
        if show_job(self.job_id).state in ("PENDING", "COMPLETING"):
            slurm(*steps.release)

    def _lasts(self, waiter: Waiter) -> bool:
        def started() -> bool:
            return show_job(self.job_id).state not in ("PENDING", "CONFIGURING")

        def settled() -> str | None:
            state = show_job(self.job_id).state
            waiting = state == "COMPLETING" or (state == "RUNNING" and time.monotonic() < due)
            return None if waiting else state

        waiter.until(started, self.queue_timeout_s, "The requeued job did not get its nodes")
        due = time.monotonic() + self.settle_s
        state = waiter.until(settled, self.settle_s + REQUEUE_TIMEOUT_S, "The job did not settle")
        if state == "CANCELLED":
            raise RestartError("Someone has cancelled the job.")
        return state in ("RUNNING", "COMPLETED")

    def _recover(self, undo: Undo) -> str:
        """Put things back as they were. Returns what Slurm would not allow."""
        problems = ""
        for action in (*reversed(undo), self._revive):
            try:
                action()
            except (RestartError, OSError) as error:
                problems += f" While undoing: {error}"
        return problems

    def _revive(self) -> None:
        """Requeue a job that stopped on our signal, for a restart that did not happen."""
        job = show_job(self.job_id)
        if job.restarts != self._signalled_run:
            self._signalled_run = None
        elif job.state in ("COMPLETED", "FAILED"):
            slurm("scontrol", "requeue", self.job_id)

    def _whereabouts(self) -> str:
        try:
            job = show_job(self.job_id)
        except RestartError as error:
            return f"The job's state is unknown: {error}"
        why = f" ({job.reason})" if job.reason not in ("", "None") else ""
        return f"Slurm job {self.job_id} is now {job.state}{why}."

    def _layout(self) -> bytes:
        try:
            return self.layout_file.read_bytes() if self.layout_file.exists() else b""
        except OSError as error:
            raise RestartError(f"The layout file cannot be read: {error}.") from None
