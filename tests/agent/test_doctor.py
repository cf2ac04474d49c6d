import pytest

from resihp_agent.cli import main
from tests.support.agent import eventually


@pytest.fixture
def doctor(node, monkeypatch, capsys):
    def run():
        for name in ("SERVER", "TOKEN", "SPOOL_DIR"):
            monkeypatch.setenv(f"RESIHP_{name}", node.environment[f"RESIHP_{name}"])
        return main(["doctor"]), capsys.readouterr().out

    return run


def test_a_sound_node_passes(doctor, scripted, daemon, open_link):
    open_link(0).mark(12, "compute")
    open_link(0, job="idle")
    eventually(lambda: daemon.connected and "job: rank 0 alive at step 12" in doctor()[1])
    status, output = doctor()
    assert status == 0
    assert "accepts the token" in output
    eventually(lambda: "idle: ranks [0] have begun no step" in doctor()[1])


def test_a_missing_daemon_and_a_wrong_token_are_named(doctor, node):
    node.token = "wrong"
    status, output = doctor()
    assert status == 1
    assert "run `resihp-agent daemon`" in output
    assert "refused the token" in output


def test_a_daemon_that_cannot_reach_its_server_is_a_problem(doctor, scripted, daemon):
    scripted.stop()
    eventually(lambda: not daemon.connected)
    status, output = doctor()
    assert status == 1
    assert f"it cannot reach {scripted.url}" in output


def test_the_agent_beside_the_whole_package_is_installed_twice(doctor, tmp_path, monkeypatch):
    for name in ("resihp", "resihp_agent"):
        (tmp_path / f"{name}-0.0.1.dist-info").mkdir()
        (tmp_path / f"{name}-0.0.1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0.0.1")
    monkeypatch.syspath_prepend(tmp_path)
    assert "resihp_agent is installed twice" in doctor()[1]
