"""Records what this release stores and sends: `python -m tests.compatibility.record`.

Run it once for each release. The folders of earlier releases are never changed.
"""

import gzip
import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec

from resihp_agent import __version__
from resihp_agent.plan import Group, Plan
from resihp_agent.protocol import commands, frames, records
from resihp_agent.protocol.description import JobRecord
from tests.support.incidents import slow_rank, steps
from tests.support.server import running_server, wait_for
from tests.support.sockets import agent_socket, blocks, step

JOB = {"type": "job", "job": "llama", "tp": 1, "pp": 1, "dp": 4, "adapts": "rebalance"}
STEPS = 35
SLOW = slow_rank(2, first=20, end=STEPS, factor=3)


def node_frames():
    gpu = frames.GpuHealth(uuid="GPU-0", clock_mhz=1_410)
    status = frames.RankStatus(rank=0, step=1, phase="compute", gpu=gpu)
    batch = {"lengths": [3, 4], "forward_s": 0.25, "backward_s": 0.5}
    detailed = step("old", node="old", micro_batches=[batch], links=[{"peer": 1, "transfer_s": 1}])
    answers = [
        records.CommandResult(job="old", command=1, generation=1, status="applied", rank=0),
        records.ProbeResult(job="old", command=2, rank=0, kind="compute", elapsed_s=0.5),
        records.EndRecord(job="old"),
    ]
    return [
        frames.Hello(protocol=frames.PROTOCOL_VERSION, node="old", version=__version__),
        frames.Heartbeat(clock=0, jobs=[frames.JobBeat(job="old", ranks=[status])], dropped=3),
        frames.Batch(sequence=1, records=[JobRecord(job="old", dp=2), *blocks(detailed)]),
        frames.Batch(sequence=2, records=[step("old", rank=1), *answers]),
    ]


def server_frames():
    to_job = {"id": 1, "job": "old", "attempt": 0, "generation": 1}
    return [
        frames.Welcome(protocol=frames.PROTOCOL_VERSION),
        frames.Ack(sequence=1),
        frames.Refusal(sequence=2, detail="why", line=1, field="rank", retry_s=1.0),
        commands.Rebalance(**to_job, shares=(3, 1)),
        commands.ApplyPlan(**to_job, plan=Plan((Group((0,), (0, 2), ("F0", "B0")),))),
        commands.Restart(**to_job, tp=1, pp=2, dp=1, layers=(1, 1), exclude_nodes=("old",)),
        commands.Probe(**to_job, kind="link", ranks=(0, 1)),
        commands.Withdraw(**to_job, target=1),
    ]


def record_frames(folder):
    sent = {"node": node_frames(), "server": server_frames()}
    packed = {side: [msgspec.msgpack.encode(f).hex() for f in sent[side]] for side in sent}
    (folder / "frames.json").write_text(json.dumps(packed, indent=1) + "\n")


def record_database(folder):
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_server(scratch, DATABASE_URL="") as server,
    ):
        server.push([JOB, *steps(range(STEPS), slow=SLOW)])
        with agent_socket(server, "spare") as agent:
            agent.beat("llama")
            wait_for(lambda: server.results("proposals/"), "a proposal")
        server.stop()
        with closing(sqlite3.connect(server.data_dir / "resihp.sqlite3")) as database:
            # Nothing secret or of this machine goes in the repository.
            for table in ("cluster_token", "cluster_setting", "cluster_pulse"):
                database.execute(f"DELETE FROM {table}")
            database.commit()
            dump = "\n".join(database.iterdump())
        (folder / "database.sql.gz").write_bytes(gzip.compress(dump.encode(), mtime=0))
        server.command("backup", folder / "backup.jsonl.gz")


if __name__ == "__main__":
    release = Path(__file__).with_name("v" + ".".join(__version__.split(".")[:2]))
    release.mkdir(exist_ok=True)
    record_frames(release)
    record_database(release)
    print(f"Wrote {release}")
