"""Works out a torchrun launch: its nodes, its command line and its environment."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from resihp_agent import megatron_flags
from resihp_agent.executors.agreement import Launch
from resihp_agent.executors.checkpoints import newest_checkpoint
from resihp_agent.executors.layout import NodeShape, RestartError, known_nodes, layout_variables
from resihp_agent.protocol.commands import Restart

PORTS = 16  # taken in turn, so that a launch never meets the last one's rendezvous


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that the node's operator has said about how to run the job."""

    job: str
    command: tuple[str, ...]
    addresses: dict[str, str]  # of every node, spares included
    spares: tuple[str, ...]
    shape: NodeShape
    port: int
    checkpoint_dir: Path
    megatron: bool = False

    def first_launch(self) -> Launch:
        return Launch(number=0, nodes=tuple(n for n in self.addresses if n not in self.spares))

    def next_launch(self, current: Launch, command: Restart) -> Launch:
        excluded = known_nodes(command.exclude_nodes, self.addresses)
        needed = self.shape.nodes_for(command)
        # A restart that excludes nothing, such as a rollback, may take back earlier ones.
        shunned = {*excluded, *current.shunned} if excluded else set()
        preferred = dict.fromkeys((*current.nodes, *current.shunned, *self.addresses))
        nodes = [node for node in preferred if node not in shunned][:needed]
        if len(nodes) < needed:
            raise RestartError(f"The layout needs {needed} nodes, and {len(nodes)} are left.")
        if self.megatron and needed != len(current.nodes) and not self._has("--global-batch-size"):
            raise RestartError("Without --global-batch-size, other DP would change the batch.")
        if not command.layers and current.restart and current.restart.pp == command.pp:
            command = replace(command, layers=current.restart.layers)
        return Launch(
            number=current.number + 1,
            nodes=tuple(nodes),
            shunned=tuple(sorted({*excluded, *current.shunned} - set(nodes))),
            restart=replace(command, exclude_nodes=tuple(excluded)),
        )

    def command_line(self, launch: Launch) -> list[str]:
        if not self.megatron or not (launch.number and newest_checkpoint(self.checkpoint_dir)):
            return list(self.command)
        add, remove = {"--load": str(self.checkpoint_dir)}, list(megatron_flags.FRESH_START_FLAGS)
        if restart := launch.restart:
            layers = () if self._has(*megatron_flags.UNSPLITTABLE_FLAGS) else restart.layers
            add |= megatron_flags.layout_flags(restart.tp, restart.pp, layers)
            remove += megatron_flags.SPLIT_FLAGS if layers else ()
        return megatron_flags.rewrite(self.command, remove, add)

    def variables(self, launch: Launch, node: str) -> dict[str, str]:
        """torchrun reads PET_X in place of its option --x."""
        return {
            "PET_NNODES": str(len(launch.nodes)),
            "PET_NODE_RANK": str(launch.nodes.index(node)),
            "PET_NPROC_PER_NODE": str(self.shape.ranks),
            "PET_MASTER_ADDR": self.addresses.get(launch.nodes[0], launch.nodes[0]),
            "PET_MASTER_PORT": str(self.port + launch.number % PORTS),
            "RESIHP_JOB": self.job,
            "RESIHP_ATTEMPT": str(launch.number),
            "RESIHP_GENERATION": str(launch.generation),
            **(layout_variables(launch.restart) if launch.restart else {}),
        }

    def _has(self, *flags: str) -> bool:
        return any(megatron_flags.flag_name(argument) in flags for argument in self.command)


def again(launch: Launch, after: Launch) -> Launch:
    """The same launch, as the attempt that follows `after`."""
    return replace(launch, number=after.number + 1)
