"""What a restart command means for a launch: its variables, its size and its nodes."""

import re
import shlex
from collections.abc import Collection
from typing import NamedTuple

from resihp_agent.megatron_flags import layout_string
from resihp_agent.protocol.commands import Restart
from resihp_agent.protocol.limits import MAX_LAYERS

NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")


class RestartError(Exception):
    """A step of a restart failed. The message is shown on the proposal."""


class NodeShape(NamedTuple):
    ranks: int
    context_parallel: int = 1

    def nodes_for(self, command: Restart) -> int:
        if len(command.layers) % command.pp or len(command.layers) > MAX_LAYERS:
            raise RestartError(f"{len(command.layers)} layer counts do not fit PP {command.pp}.")
        ranks = command.tp * command.pp * command.dp * self.context_parallel
        if ranks % self.ranks:
            raise RestartError(f"{ranks} ranks do not fill whole nodes of {self.ranks}.")
        return ranks // self.ranks


def known_nodes(names: Collection[str], known: Collection[str]) -> list[str]:
    """The server's names as this side spells them. No other text of the server's is ever used."""
    found = []
    for name in names:
        # A host may report its full name, where the cluster lists the short one.
        matches = [node for node in (name, name.partition(".")[0]) if node in known]
        if not NODE_NAME.fullmatch(name) or not matches:
            raise RestartError(f"{name[:60]!r} is not one of this job's nodes.")
        found.append(matches[0])
    return found


def layout_variables(command: Restart) -> dict[str, str]:
    variables = {
        "RESIHP_TP": str(command.tp),
        "RESIHP_PP": str(command.pp),
        "RESIHP_DP": str(command.dp),
    }
    if command.layers:
        variables["RESIHP_LAYERS"] = ",".join(map(str, command.layers))
        variables["RESIHP_MEGATRON_LAYOUT"] = layout_string(command.layers)
    return variables


def shell_exports(variables: dict[str, str]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


def describe(command: Restart) -> str:
    return f"TP {command.tp}, PP {command.pp}, DP {command.dp}"
