"""Decides for all ranks whether a round counts, and which plan runs next.

It holds nothing that the ranks cannot tell a successor, so losing it costs one step at most. It
has no clock or network of its own.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from resihp_agent.plan import Plan
from resihp_agent.protocol.commands import ApplyPlan, Withdraw
from resihp_agent.protocol.records import CommandResult
from resihp_agent.runtime import events
from resihp_agent.runtime.folders import OutputFolder
from resihp_agent.runtime.messages import (
    Assignment,
    Begin,
    Commit,
    Finish,
    FromRank,
    Halt,
    Hello,
    Origin,
    Ready,
    Round,
    Status,
    Task,
    ToRank,
    Welcome,
)
from resihp_agent.runtime.plans import Plans, absent, choose_sources, stopgap_plan
from resihp_agent.runtime.roster import Roster
from resihp_agent.runtime.settings import Settings

_MAX_FAILURES_IN_A_ROW = 10
_HUNG_AFTER_STEPS = 5


@dataclass
class _Running:
    begin: Begin
    round: Round
    task: Task
    step: int
    started_at: float
    ranks: set[int]
    ready: dict[int, Ready] = field(default_factory=dict)


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        send: Callable[[Iterable[int], ToRank], None],
        announce: Callable[[events.Event], None],
    ) -> None:
        self._settings, self._send, self._announce = settings, send, announce
        self._folder = OutputFolder(settings.output_dir)
        self._roster, self._plans = Roster(settings), Plans(settings)
        self._running: _Running | None = None
        self._attempt: int | None = None
        self._unwelcomed: set[int] = set()
        self._stopgap: Plan | None = None
        self._finish: Finish | None = None
        self._stopping = False
        self._epoch = self._last_begun = self._saved_step = self._failures = 0
        self._now = self._step_s = 0.0
        self._paused_at: float | None = None
        self._awaited: list[int] = []

    def receive(self, rank: int, message: FromRank, now: float) -> None:
        self._now = now
        match message:
            case Ready():
                if (running := self._running) and message.round == running.round:
                    running.ready[rank] = message
                    if len(running.ready) < len(running.ranks):
                        return
            case Hello():
                self._join(message)
            case Status():
                self._note_status(rank, message)
            case ApplyPlan():
                if reason := self._plans.offer(message):
                    self._answer(Assignment(message.generation, message.plan, message.id), reason)
            case Withdraw():
                self._plans.withdraw(message.target)
            case Finish():
                self._stopping = True
                if message.error:
                    self._end(message.error)
        self.tick(now)

    def leave(self, rank: int, now: float) -> None:
        self._now = now
        self._roster.leave(rank)
        if self._running and rank in self._running.ranks:
            self._abandon(self._running, f"rank {rank} is gone")
        self.tick(now)

    def tick(self, now: float) -> None:
        self._now = now
        if self._finish or not self._roster.present:
            return
        try:
            self._welcome()
            if self._running:
                self._watch(self._running)
            elif self._attempt is not None and self._roster.answered(now):
                self._try_to_begin()
        except OSError as error:
            self._end(f"cannot write to {self._settings.output_dir}: {error}")

    def _join(self, hello: Hello) -> None:
        self._roster.join(hello, self._now)
        self._epoch = max(self._epoch, hello.status.epoch)
        if self._finish:
            self._send([hello.rank], self._finish)
        elif hello.known is None:
            self._unwelcomed.add(hello.rank)
        else:
            self._attempt = hello.known.attempt
            self._plans.adopt(hello.known.approved)

    def _welcome(self) -> None:
        present, everyone = self._roster.present, self._settings.world_size
        if self._attempt is None:
            if self._roster.complete(self._now) and 2 * len(present) > everyone:
                self._attempt = self._folder.claim_attempt()
            elif self._stopping:
                self._end("")
            elif self._roster.complete(self._now):
                self._say_waiting(absent(self._plans.approved.plan, present))
        if self._attempt is not None and self._unwelcomed:
            self._send(self._unwelcomed & present, Welcome(self._attempt, self._plans.approved))
            self._unwelcomed.clear()

    def _note_status(self, rank: int, status: Status) -> None:
        if status.epoch < self._last_begun:
            return
        if self._running and rank in self._running.ranks:
            self._abandon(self._running, f"rank {rank} lost a peer ({status.error})")
            self._failures += 1
            if self._failures >= _MAX_FAILURES_IN_A_ROW:
                self._end(f"the ranks cannot reach one another: {status.error}")
        self._roster.statuses[rank] = status

    def _try_to_begin(self) -> None:
        roster = self._roster
        if roster.commit and (late := roster.missed_commit()):
            self._send(late, roster.commit)
            self._halt()
            return
        available, complete = roster.available, roster.complete(self._now)
        if complete:
            self._refuse_unrunnable()
        if chosen := self._plans.choose(available):
            self._begin(chosen, None)
        elif complete:
            self._fall_back()

    def _fall_back(self) -> None:
        approved, available = self._plans.approved, self._roster.available
        if self._stopgap and not absent(self._stopgap, available):
            self._begin(approved, self._stopgap)
            return
        due = self._stopping or self._now - self._roster.asked_at >= self._settings.plan_wait_s
        if due and (stopgap := stopgap_plan(self._settings, approved.plan, available)):
            self._begin(approved, stopgap)
        elif self._stopping:
            self._end("stopped with too few ranks to write a checkpoint")
        else:
            self._paused_at = None
            self._say_waiting(absent(approved.plan, available))

    def _begin(self, approved: Assignment, stopgap: Plan | None) -> None:
        roster, plan = self._roster, stopgap or approved.plan
        sources = choose_sources(self._settings, plan, roster.holders())
        if not sources and not roster.complete(self._now):
            return  # a holder may be on its way
        saved = self._folder.newest_checkpoint()
        step = self._saved_step = saved or 0
        origin: Origin = "initial weights" if saved is None else "checkpoint"
        if sources and roster.commit:
            step, origin = roster.commit.step, "peers"
        self._epoch = self._last_begun = self._epoch + 1
        self._stopgap, self._awaited = stopgap, []
        store = roster.stores[min(plan.devices)]
        begin = Begin(self._epoch, approved, stopgap, step, origin, sources or {}, store)
        started_at, self._paused_at = self._paused_at or self._now, None
        first = Round(self._epoch, 0)
        self._running = _Running(begin, first, "switch", step, started_at, set(begin.members))
        self._send(roster.present, begin)
        self._announce(
            events.Switching(approved.generation, step, origin, plan.devices, bool(stopgap))
        )

    def _watch(self, running: _Running) -> None:
        if len(running.ready) == len(running.ranks):
            self._commit(running)
            return
        self._refuse_unrunnable()
        patience_s = max(self._settings.silence_s, _HUNG_AFTER_STEPS * self._step_s)
        overdue = running.task == "train" and self._now - running.started_at > patience_s
        if overdue and self._better_plan(running.begin):
            self._abandon(running, "it is overdue, and a new plan is waiting")

    def _commit(self, running: _Running) -> None:
        begin, scale = running.begin, 1.0
        if running.task == "train":
            scale = self._close_step(running)
        elif running.task == "switch":
            self._close_switch(running)
        elif running.task == "save":
            self._folder.publish_checkpoint(begin.epoch, running.step)
            self._saved_step = running.step
            self._announce(events.Saved(str(self._folder.checkpoint(running.step))))
        else:
            self._folder.publish_model(begin.epoch)
            self._announce(events.Saved(str(self._folder.model)))
            self._end("")
        if self._finish:
            return
        step = running.step + (running.task == "train")
        then = self._next_task(begin, step)
        self._roster.commit = Commit(running.round, step, scale, then)
        self._send(self._roster.present, self._roster.commit)
        if then:
            following = Round(begin.epoch, running.round.number + 1)
            self._running = _Running(
                begin, following, then, step, self._now, set(begin.plan.devices)
            )
        elif self._stopping:
            self._end("")
        else:
            self._paused_at = self._now
            self._halt()

    def _close_step(self, running: _Running) -> float:
        """Returns the factor that averages the gradient over all labelled tokens, and clips it."""
        settings, parts = self._settings, running.ready.values()
        labels = max(1, sum(part.labels for part in parts))
        loss = math.fsum(part.loss for part in parts) / labels
        norm = math.sqrt(math.fsum(part.gradient_squares for part in parts)) / labels
        if not math.isfinite(loss + norm):
            self._end(f"step {running.step} has loss {loss} and gradient norm {norm}")
            return 0.0
        self._step_s, self._failures = self._now - running.started_at, 0
        tokens = settings.micro_batches * settings.sequence_length
        generation = running.begin.approved.generation
        self._announce(events.Stepped(running.step, generation, loss, norm, tokens, self._step_s))
        return min(1.0, settings.optimizer.max_gradient_norm / (norm + 1e-6)) / labels

    def _close_switch(self, running: _Running) -> None:
        assignment, pause_s = running.begin.approved, self._now - running.started_at
        if assignment.generation > self._plans.approved.generation:
            self._plans.adopt(assignment)
            self._answer(assignment, "", "applied", running.step, pause_s)
        self._announce(events.Switched(assignment.generation, running.step, pause_s))

    def _next_task(self, begin: Begin, step: int) -> Task | None:
        done = step >= self._settings.steps
        due = done or self._stopping or step % self._settings.checkpoint_every == 0
        if due and step > self._saved_step:
            return "save"
        if done:
            return "export"
        return None if self._stopping or self._better_plan(begin) else "train"

    def _better_plan(self, begin: Begin) -> bool:
        chosen = self._plans.choose(self._roster.available)
        if chosen is None:
            return False
        return begin.stopgap is not None or chosen.generation > begin.approved.generation

    def _refuse_unrunnable(self) -> None:
        present = self._roster.available
        for offer in self._plans.drop_unrunnable(present):
            self._answer(
                offer, f"the plan needs ranks {absent(offer.plan, present)[:64]}, which are gone"
            )

    def _answer(
        self,
        assignment: Assignment,
        detail: str,
        status: Literal["applied", "failed"] = "failed",
        step: int | None = None,
        pause_s: float | None = None,
    ) -> None:
        result = CommandResult(
            job=self._settings.job,
            attempt=self._attempt or 0,
            command=assignment.command or 0,
            generation=assignment.generation,
            status=status,
            step=step,
            pause_s=pause_s,
            detail=detail,
        )
        self._send(self._roster.present, result)

    def _say_waiting(self, ranks: list[int]) -> None:
        if ranks != self._awaited:
            self._awaited = ranks
            self._announce(events.Waiting(ranks))

    def _abandon(self, running: _Running, reason: str) -> None:
        self._announce(events.Abandoned(running.task, running.step, reason))
        self._halt()

    def _halt(self) -> None:
        self._running = None
        self._roster.ask(self._now)
        self._send(self._roster.present, Halt(self._epoch))

    def _end(self, error: str) -> None:
        if not self._finish:
            self._running, self._finish = None, Finish(error)
            self._send(self._roster.present, self._finish)
