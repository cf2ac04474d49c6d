"""The node daemon: gathers a node's ranks and streams them to the server over one websocket."""

from resihp_agent.daemon.service import Daemon
from resihp_agent.daemon.settings import DaemonSettings

__all__ = ["Daemon", "DaemonSettings"]
