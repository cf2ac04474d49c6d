import os

import pytest

from resihp_agent import environment


def launch(monkeypatch, **variables):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr("sys.argv", ["/code/train.py"])


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"RESIHP_JOB": "llama", "SLURM_JOB_ID": 7}, "llama"),
        ({"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "gpt"}, "gpt-7"),
        ({"TORCHELASTIC_RUN_ID": "0123456789"}, "train-01234567"),
        ({"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8}, "train"),
        ({"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8}, "train-7"),
        ({}, "train-8"),
    ],
)
def test_job_name(monkeypatch, variables, name):
    launch(monkeypatch, **variables)
    monkeypatch.setattr(os, "getppid", lambda: 7)
    monkeypatch.setattr(os, "getpid", lambda: 8)
    assert environment.job_name() == name


def test_attempts_rise_through_both_kinds_of_restart(monkeypatch):
    attempts = []
    for requeues, restarts in [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]:
        torchrun = {"TORCHELASTIC_RESTART_COUNT": restarts, "TORCHELASTIC_MAX_RESTARTS": 2}
        launch(monkeypatch, SLURM_RESTART_COUNT=requeues, **torchrun)
        attempts.append(environment.attempt())
    assert attempts == [0, 1, 2, 3, 4]


def test_a_variable_that_is_no_number_is_passed_over(monkeypatch):
    launch(monkeypatch, RANK="first", SLURM_PROCID=3, WORLD_SIZE=8)
    assert environment.rank_and_world_size() == (3, 8)
