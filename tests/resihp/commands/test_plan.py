import json
import subprocess
import sys

import msgspec
import pytest

from resihp.cli import main
from tests.support.planning import small_scenario

FIELDS = json.loads(msgspec.json.encode(small_scenario(faults={1: 0, 6: 0.5})))


@pytest.fixture
def plan(tmp_path, capsys):
    def run(content, *flags):
        path = tmp_path / "scenario.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        status = main(["plan", str(path), "--budget", "0.05", *flags])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("policy", ["default", "paper"])
def test_the_referee_takes_the_output_as_it_stands(reference_dir, tmp_path, policy):
    scenario, output = reference_dir / "scenarios" / "7b-16-mixed.json", tmp_path / "plan.json"
    command = ["-X", "importtime", "-m", "resihp", "plan", scenario, "--json", "--policy", policy]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    output.write_text(done.stdout)
    score = subprocess.check_output(
        [sys.executable, reference_dir / "tools" / "referee.py", scenario, output]
    )
    assert json.loads(score)["yield"] > {"default": 0.95, "paper": 0.8}[policy]
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert not imported & {"django", "scipy", "pandas", "sklearn", "torch"}


def test_the_text_shows_before_and_after(plan):
    status, out, _ = plan(FIELDS | {"name": "night\x1b[2J"})
    assert status == 0
    assert "\x1b" not in out
    for part in ("Dead: 1", "Slow: 6 at 50%", "Before: stopped", "After: ", "Drop dead device 1."):
        assert part in out


def test_a_preset_or_a_config_stands_in_for_the_model(plan, tmp_path):
    fields = {key: value for key, value in FIELDS.items() if key != "model"} | {
        "device_bytes": 8e10
    }
    assert "28 layers" in plan(fields, "--model", "qwen2.5-7b")[1]
    config = tmp_path / "config.json"
    config.write_text(
        '{"model_type":"gpt2","n_layer":6,"n_embd":768,"n_head":12,"vocab_size":50257}'
    )
    assert "6 layers" in plan(fields, "--model", str(config))[1]
    assert "choose from llama2-13b" in plan(fields, "--model", "llama")[2]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "not a valid scenario"),
        (b"[" * 100_000, "not a valid scenario"),
        (b'{"name": "\xff"}', "not a valid scenario"),
        ({}, "missing required field `model`"),
        (FIELDS | {"speeds": [1, -1]}, "$.speeds[1]"),
        (FIELDS | {"speeds": [1] * 7}, "speeds has 7 entries, but tp x dp x pp is 8"),
        (FIELDS | {"tp_efficiency": {"1": 1}}, "lacks the launch degree, 2"),
        (FIELDS | {"tp_efficiency": {"two": 1}}, "tp_efficiency"),
        (FIELDS | {"micro_batches": 10**9}, "over the limit"),
        (FIELDS | {"nodes": [0]}, "nodes has 1 entries"),
        (FIELDS | {"slow_links": [{"devices": [8], "delay_s": 1}]}, "outside 0 to 7"),
        (FIELDS | {"model": FIELDS["model"] | {"layers": 1}}, "only 1 layers"),
        (FIELDS | {"device_bytes": 1}, "no plan is feasible: the memory of the 7 living devices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_scenario_gets_a_message_and_no_plan(plan, content, complaint):
    status, out, error = plan(content, "--json")
    assert (status, out) == (2, "")
    assert complaint in error


def test_a_missing_file_is_named(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "absent.json")]) == 2
    assert "absent.json: No such file" in capsys.readouterr().err
