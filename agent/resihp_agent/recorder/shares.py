"""Lets a running job take up new shares of the global batch, all ranks on the same step."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from resihp_agent.protocol.commands import Command, Rebalance, Withdraw
from resihp_agent.protocol.records import CommandResult
from resihp_agent.recorder.recorder import Recorder

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

NO_VOTE = -1


class Ballot:
    """The rebalances that one rank has heard of and could still take up."""

    def __init__(self) -> None:
        self._open: dict[int, Rebalance] = {}
        self._withdrawn: set[int] = set()
        self._last_chosen = NO_VOTE

    def hear(self, commands: Iterable[Command]) -> None:
        for command in commands:
            if isinstance(command, Rebalance) and command.id > self._last_chosen:
                self._open[command.id] = command
            elif isinstance(command, Withdraw):
                self._withdrawn.add(command.target)

    def vote(self) -> int:
        """For the newest."""
        return max(self._open.keys() - self._withdrawn, default=NO_VOTE)

    def count(self, lowest: int, highest: int) -> Rebalance | None:
        """The command for which every rank voted, if there is one. Older ones lapse with it."""
        if lowest != highest or lowest == NO_VOTE:
            return None
        chosen, self._last_chosen = self._open[lowest], lowest
        self._open = {key: command for key, command in self._open.items() if key > lowest}
        return chosen


class Shares:
    """Which of the global batch's micro-batches this replica runs.

    Every rank of the job creates one, and calls `agree` at the start of every step. Scale losses
    by the whole batch and sum gradients over replicas, so that shares do not change the result.
    """

    def __init__(
        self, recorder: Recorder, micro_batches: int, group: "ProcessGroup | None" = None
    ) -> None:
        """`group` holds all ranks. By default it is a gloo group, so no GPU is waited for."""
        import torch.distributed as dist

        if group is None and dist.get_backend() != "gloo":
            group = dist.new_group(backend="gloo")
        if recorder.replica is None:
            raise ValueError("a pipelined job must tell its Recorder which replica it is in")
        self._recorder, self._group, self._replica = recorder, group, recorder.replica
        self._ballot = Ballot()
        even, extra = divmod(micro_batches, recorder.replicas)
        self.counts: Sequence[int] = [even + (r < extra) for r in range(recorder.replicas)]
        recorder.describe(adapts="rebalance", micro_batches=micro_batches)

    def agree(self) -> range:
        """This step's micro-batches. It is a collective, and fails as the job's others would.

        Commands reach nodes at different moments, so one takes effect only on the first step at
        which every rank holds it and none has seen it withdrawn.
        """
        self._ballot.hear(self._recorder.take_commands())
        with self._recorder.phase("waiting"):
            lowest, highest = self._poll(self._ballot.vote())
        if command := self._ballot.count(lowest, highest):
            self._take_up(command)
        first = sum(self.counts[: self._replica])
        return range(first, first + self.counts[self._replica])

    def _poll(self, vote: int) -> tuple[int, int]:
        import torch
        import torch.distributed as dist

        votes = torch.tensor([vote, -vote], device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MIN, group=self._group)
        return int(votes[0]), -int(votes[1])

    def _take_up(self, command: Rebalance) -> None:
        recorder, total = self._recorder, sum(self.counts)
        if command.generation <= recorder.generation:
            self._report(command, "failed", f"the job already runs plan {recorder.generation}")
        elif len(command.shares) != len(self.counts) or sum(command.shares) != total:
            needed = f"{len(self.counts)} shares that add up to {total}"
            self._report(command, "failed", f"the job needs {needed}")
        else:
            self.counts, recorder.generation = command.shares, command.generation
            self._report(command, "applied")

    def _report(
        self, command: Rebalance, status: Literal["applied", "failed"], detail: str = ""
    ) -> None:
        result = CommandResult(
            job=command.job,
            attempt=command.attempt,
            command=command.id,
            generation=command.generation,
            status=status,
            rank=self._recorder.rank,
            step=self._recorder.step_number,
            detail=detail,
        )
        self._recorder.link.send(result)
