"""The daemon against a server that is away, cuts it off or refuses."""

import resource
import shutil
import ssl
import subprocess

import pytest

from resihp_agent.daemon import uplink
from resihp_agent.protocol import frames
from resihp_agent.protocol.blocks import StepBlock
from resihp_agent.protocol.description import JobRecord
from resihp_agent.protocol.records import MicroBatch
from tests.support.agent import ScriptedServer, eventually, ranks_of, step_record
from tests.support.services import require


def send_steps(link, steps, **fields):
    for step in steps:
        link.send(step_record(step, link.rank, **fields))


def test_a_nodes_step_travels_as_one_block(scripted, daemon, open_link, monkeypatch):
    monkeypatch.setattr("resihp_agent.daemon.gathering.LINGER_S", 60)
    links = [open_link(rank) for rank in range(4)]
    eventually(lambda: all(map(scripted.status, range(4))))
    for link in links:
        send_steps(link, range(3))
    eventually(lambda: len(scripted.records) == 3)
    blocks = [(block.step, block.node, sorted(ranks_of(block))) for block in scripted.records]
    assert blocks == [(step, "node-0", [0, 1, 2, 3]) for step in range(3)]
    assert "Sec-WebSocket-Extensions" not in scripted.requests[0].headers


def test_a_batch_is_sent_again_until_it_is_acknowledged(scripted, daemon, open_link):
    scripted.answer = lambda batch: scripted.cut()
    send_steps(open_link(), range(5))
    eventually(lambda: len(scripted.batches) >= 2)
    scripted.answer = scripted.acknowledge
    eventually(lambda: scripted.steps() == list(range(5)))


def test_a_server_that_stops_answering_is_given_up_on(scripted, daemon, open_link, monkeypatch):
    monkeypatch.setattr(uplink, "ANSWER_TIMEOUT_S", 0.5)
    scripted.answer = lambda batch: None
    send_steps(open_link(), [0])
    eventually(lambda: len(scripted.requests) >= 2)
    scripted.answer = scripted.acknowledge
    eventually(lambda: 0 in scripted.steps())


def test_the_spool_survives_a_killed_daemon(scripted, node, open_link):
    scripted.stop()
    killed, link = node.daemon_process(), open_link()
    send_steps(link, range(20))
    assert link.flush(60)
    killed.kill()
    killed.wait()
    scripted.start()
    with node.daemon():
        eventually(lambda: scripted.steps() == list(range(20)))
        link.close()
    scripted.records.clear()
    with node.daemon() as daemon:
        eventually(lambda: daemon.connected)
    assert not scripted.of_type(StepBlock)


def test_a_full_spool_keeps_the_newest_steps_and_counts_the_rest(scripted, node, open_link):
    scripted.stop()
    with node.daemon(spool_bytes=2_000):
        link = open_link()
        link.send(JobRecord(job="job"))
        send_steps(link, range(100))
        assert link.flush(60)
        scripted.start()
        eventually(lambda: 99 in scripted.steps() and scripted.heartbeats)
        link.close()
    dropped = scripted.heartbeats[-1].dropped
    assert dropped > 50
    assert scripted.steps() == list(range(dropped, 100))
    assert scripted.of_type(JobRecord)


def test_a_full_disk_loses_nothing_while_the_daemon_lives(scripted, node, open_link):
    scripted.stop()
    daemon = node.daemon_process(stderr=subprocess.PIPE)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (2**16, 2**16))
    send_steps(open_link(), range(50), micro_batches=[MicroBatch(tokens=1)] * 1_000)
    assert any("spooling in memory" in line for line in daemon.stderr)
    scripted.start()
    eventually(lambda: scripted.steps() == list(range(50)))


def test_a_damaged_spool_is_set_aside(scripted, node, open_link):
    node.spool_dir.mkdir()
    (node.spool_dir / "spool-1.sqlite3").write_text("not a database" * 100)
    with node.daemon():
        link = open_link()
        send_steps(link, [0])
        eventually(lambda: scripted.steps() == [0])
        link.close()
    assert (node.spool_dir / "spool-1.damaged").exists()


def test_a_refusal_for_now_keeps_the_order(scripted, daemon, open_link):
    def busy(batch):
        if len(scripted.batches) <= 2:
            return frames.Refusal(sequence=batch.sequence, detail="disk full", retry_s=0.05)
        return scripted.acknowledge(batch)

    scripted.answer = busy
    send_steps(open_link(), range(10))
    eventually(lambda: scripted.steps() == list(range(10)))


@pytest.mark.parametrize("names_the_line", [True, False])
def test_a_refusal_for_good_costs_only_the_record(scripted, daemon, open_link, names_the_line):
    def choosy(batch):
        steps = [block.step for block in batch.records]
        if 6 not in steps:
            return scripted.acknowledge(batch)
        line = steps.index(6) + 1 if names_the_line else None
        return frames.Refusal(sequence=batch.sequence, detail="bad", line=line)

    scripted.answer = choosy
    link = open_link()
    send_steps(link, range(10))
    eventually(lambda: scripted.steps() == [0, 1, 2, 3, 4, 5, 7, 8, 9])
    open_link(1)  # news brings the next heartbeat forward
    eventually(lambda: scripted.heartbeats[-1].dropped == 1)


def test_proxy_variables_do_not_apply_to_loopback(scripted, node, monkeypatch):
    proxy = ScriptedServer()
    for name in ("http_proxy", "https_proxy", "ws_proxy"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with node.daemon() as daemon:
        eventually(lambda: daemon.connected)
    proxy.stop()
    assert scripted.requests


@pytest.fixture
def tls_server(tmp_path):
    """It has a self-signed certificate for 127.0.0.1."""
    require(shutil.which("openssl"), "openssl")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = ScriptedServer(ssl=context)
    server.certificate = certificate
    yield server
    server.stop()


def test_the_token_goes_only_to_a_server_with_a_trusted_certificate(tls_server, node, caplog):
    node.server_url = tls_server.url
    with node.daemon():
        eventually(lambda: "not trusted: self" in caplog.text)
    node.server_url = tls_server.url.replace("127.0.0.1", "localhost")
    with node.daemon(ca_file=tls_server.certificate):
        eventually(lambda: "Hostname mismatch" in caplog.text)
    assert not tls_server.requests
    node.server_url = tls_server.url
    with node.daemon(ca_file=tls_server.certificate) as daemon:
        eventually(lambda: daemon.connected)
