import importlib.metadata
import importlib.util
import shlex
import sys
import tomllib
from types import ModuleType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resihp_agent.megatron_flags import LAYOUT_FLAG, layout_string
from resihp_agent.protocol.description import JobRecord, RestartDescription
from scheduling.exporters import export
from tests.support.restarts import restart
from tests.support.services import require


def exported(framework, description=None, **changes):
    described = RestartDescription(framework=framework, global_batch=96, **(description or {}))
    job = JobRecord(
        job="job", tp=2, pp=4, dp=4, layers=(8,) * 4, devices_per_node=8, restart=described
    )
    command = restart(**{"tp": 2, "pp": 4, "dp": 4} | changes)
    return {part.title: part.text for part in export(job, command)}


def flags_in(text):
    words = shlex.split(text.replace("\\\n", ""))
    return dict(zip(words[::2], words[1::2], strict=True))


@pytest.fixture(scope="module")
def megatron_layout():
    """Megatron's own parser, without the rest of its package, which wants a GPU build of torch."""
    require(importlib.util.find_spec("megatron"), "megatron-core")
    folder = importlib.metadata.distribution("megatron-core").locate_file("megatron/core")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("megatron", "megatron.core", "megatron.core._rank_utils"):
            stub = ModuleType(name)
            stub.parallel_state = stub.safe_get_rank = None
            patch.setitem(sys.modules, name, stub)
        for name in ("enums", "pipeline_parallel_layer_layout"):
            path = folder / f"transformer/{name}.py"
            spec = importlib.util.spec_from_file_location(f"megatron.core.transformer.{name}", path)
            module = importlib.util.module_from_spec(spec)
            patch.setitem(sys.modules, spec.name, module)
            spec.loader.exec_module(module)
    return module.PipelineParallelLayerLayout


@given(pp=st.integers(1, 16), chunks=st.integers(1, 4), data=st.data())
def test_megatrons_parser_places_the_layers_as_we_do(megatron_layout, pp, chunks, data):
    layers = data.draw(st.lists(st.integers(0, 40), min_size=pp * chunks, max_size=pp * chunks))
    parsed = megatron_layout(layout_string(layers), pp)
    parsed.validate_layer_layout(sum(layers), None)
    for stage, own in enumerate(parsed.layout):
        assert [sum(x.name == "decoder" for x in chunk) for chunk in own] == layers[stage::pp]


def test_a_resplit_for_megatron(megatron_layout):
    flags = ("--num-layers", "--account-for-loss-in-pipeline-split", "--finetune")
    parts = exported("megatron", {"flags": flags}, layers=(9, 5, 9, 9))
    added = flags_in(parts["Megatron flags to add or replace"])
    assert added[LAYOUT_FLAG] == "Et*9|t*5|t*9|t*9L"
    megatron_layout(added[LAYOUT_FLAG], 4).validate_layer_layout(32, None)
    with pytest.raises(AssertionError):
        megatron_layout(added[LAYOUT_FLAG], 4).validate_layer_layout(31, None)
    assert parts["Megatron flags to remove"].split() == list(flags[1:])
    assert "Nodes to exclude" not in parts


def test_fewer_replicas_keep_megatrons_split_and_batch():
    flags = ("--decoder-last-pipeline-num-layers",)
    parts = exported("megatron", {"flags": flags}, dp=3, layers=(8,) * 4, exclude_nodes=("n2",))
    assert flags_in(parts.pop("Megatron flags to add or replace")) == {
        "--tensor-model-parallel-size": "2",
        "--pipeline-model-parallel-size": "4",
        "--global-batch-size": "96",
    }
    assert parts == {"Nodes to exclude": "n2", "sbatch options": "--nodes=3 --exclude=n2"}


@pytest.mark.parametrize(("version", "head"), [("0.2.2", "output"), ("v0.3.0.dev1", "lm_head")])
def test_torchtitans_fragment_names_every_module_once(version, head):
    parts = exported("torchtitan", {"version": version}, pp=2, dp=6, layers=(17, 15))
    config = tomllib.loads(parts["torchtitan config"])
    first, last = config["parallelism"]["module_fqns_per_model_part"]
    assert first + last == ["tok_embeddings", *(f"layers.{n}" for n in range(32)), "norm", head]
    assert first[-1] == "layers.16"
    assert config["training"] == {"global_batch_size": 96, "local_batch_size": 16}


def test_the_first_torchtitan_release_takes_split_points():
    parts = exported("torchtitan", {"version": "0.1.0"}, pp=2, layers=(17, 15))
    config = tomllib.loads(parts["torchtitan config"])
    assert config["parallelism"]["pipeline_parallel_split_points"] == ["layers.17"]


def test_a_nodes_name_stays_text_in_a_shell():
    parts = exported("pytorch", dp=3, exclude_nodes=("n1; $(id)", "n'2"))
    assert shlex.split(parts["sbatch options"]) == ["--nodes=3", "--exclude=n1; $(id),n'2"]
    assert "export RESIHP_DP=3" in parts["Environment of the relaunched job"]
