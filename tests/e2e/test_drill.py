import json
import os
import subprocess
import sys

import pytest


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_the_drill_recovers_from_both_faults_and_leaves_nothing_behind(tmp_path):
    command = [sys.executable, "-m", "resihp", "drill", "--json"]
    environment = os.environ | {"RESIHP_DATA_DIR": str(tmp_path / "own")}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=environment, start_new_session=True
    ) as drill:
        output, _ = drill.communicate()
    assert drill.returncode == 0
    report = json.loads(output)
    slow, dead = report["faults"]
    assert (slow["kind"], slow["steps_lost"]) == ("slow_device", 0)
    assert dead["kind"] == "dead_rank" and dead["steps_lost"] <= 1
    assert slow["tokens_per_s_after"] > slow["tokens_per_s_during"] > 0
    assert dead["tokens_per_s_after"] > dead["tokens_per_s_during"] == 0
    assert report["max_loss_difference"] < 1e-4
    assert not (tmp_path / "own").exists()
    with pytest.raises(ProcessLookupError):
        os.killpg(drill.pid, 0)
