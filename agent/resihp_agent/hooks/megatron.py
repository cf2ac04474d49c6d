"""For Megatron: `pretrain(..., recorded(forward_step))`, or `attach(model)` in a loop of your own.

Passes are timed by hooks on the model. Everything else is learned by listening to the timers that
Megatron starts and stops anyway, at any timing level, so nothing is synchronised for our sake.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.timers import Timers
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.utils import get_model_config

from resihp_agent.hooks.passes import PassWatcher
from resihp_agent.protocol.description import ModelDescription, RestartDescription
from resihp_agent.recorder import Recorder
from resihp_agent.recorder.containment import contained
from resihp_agent.recorder.tape import Activity

SCHEDULE_TIMER = "forward-backward"
ACTIVITIES: dict[str, Activity] = {
    "forward-compute": "gap",  # fetches the batch, until the model's own hook takes over
    "all-grads-sync": "exchange",
    "embedding-grads-all-reduce": "exchange",
    "optimizer": "optimizer",
    "save-checkpoint": "checkpoint",
    "save-checkpoint-non-persistent": "checkpoint",
    "eval-time": "evaluation",
}
# The stages that a transfer waits for, relative to this one.
TRANSFERS = {
    "forward-recv": (-1,),
    "backward-send": (-1,),
    "backward-send-forward-recv": (-1,),
    "forward-send": (1,),
    "backward-recv": (1,),
    "forward-send-backward-recv": (1,),
    "forward-send-forward-recv": (-1, 1),
    "backward-send-backward-recv": (-1, 1),
    "forward-backward-send-forward-backward-recv": (-1, 1),
}


def attach(
    model: torch.nn.Module | Sequence[torch.nn.Module], job: str | None = None, **options: Any
) -> Recorder:
    """Record a model, or the chunks of an interleaved one. `options` are those of `Recorder`."""
    watcher = _ScheduleWatcher(job, options)
    for chunk in [model] if isinstance(model, torch.nn.Module) else model:
        watcher.watch(chunk)
    return watcher.recorder


def recorded(
    forward_step: Callable[..., Any], job: str | None = None, **options: Any
) -> Callable[..., Any]:
    """For `pretrain`, which builds the model itself. Attaches to each chunk when it first runs."""
    watcher: _ScheduleWatcher | None = None

    @wraps(forward_step)
    def recording(data_iterator: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal watcher
        watcher = watcher or _ScheduleWatcher(job, options)
        watcher.watch(model)
        return forward_step(data_iterator, model, *args, **kwargs)

    return recording


class _ScheduleWatcher:
    def __init__(self, job: str | None, options: dict[str, Any]) -> None:
        self.recorder = Recorder(job, **options)
        self.link = self.recorder.link
        self._chunks: list[torch.nn.Module] = []
        self._neighbours: dict[int, int] = {}
        self._evaluating = False

    @contained
    def watch(self, chunk: torch.nn.Module) -> None:
        if chunk in self._chunks:
            return
        self._chunks.append(chunk)
        config = get_model_config(chunk)
        number = len(self._chunks) - 1 if config.virtual_pipeline_model_parallel_size else None
        PassWatcher(self.recorder, chunk, lambda: self.recorder.enter("other"), number)
        if len(self._chunks) == 1:
            config.timers = config.timers or Timers(log_level=0, log_option="max")
            self._listen_to(config.timers)
            self._locate(config)

    @contained
    def on_timer(self, name: str, started: bool) -> None:
        recorder = self.recorder
        if name == SCHEDULE_TIMER and started:
            self._evaluating = not (self._chunks[0].training and torch.is_grad_enabled())
        if self._evaluating:
            self._evaluating = name != SCHEDULE_TIMER or started
            recorder.enter("evaluation")
        elif name == SCHEDULE_TIMER:
            recorder.step_number = _iteration(default=recorder.step_number)
            if not started:
                recorder.end_step()
            recorder.enter("other")
        elif not started:
            recorder.enter("other")
        elif name in TRANSFERS:
            recorder.enter("waiting", None, [self._neighbours[side] for side in TRANSFERS[name]])
        else:
            recorder.enter(ACTIVITIES[name])

    def _locate(self, config: Any) -> None:
        self.recorder.replica = parallel_state.get_data_parallel_rank()
        self.recorder.stage = parallel_state.get_pipeline_model_parallel_rank()
        self._neighbours = {
            -1: parallel_state.get_pipeline_model_parallel_prev_rank(),
            1: parallel_state.get_pipeline_model_parallel_next_rank(),
        }
        self.recorder.describe(**(_describe(config) | self.recorder.description))

    def _listen_to(self, timers: Any) -> None:
        """Change the object itself: the training loop holds it too, and times saves with it."""
        on_timer, plain = self.on_timer, type(timers)

        def timer(this: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            found = plain.__call__(this, name, *args, **kwargs)
            heard = name in ACTIVITIES or name in TRANSFERS or name == SCHEDULE_TIMER
            return _HeardTimer(found, name, on_timer) if heard else found

        timers.__class__ = type(plain.__name__, (plain,), {"__call__": timer})
        self.recorder.on_close(lambda: setattr(timers, "__class__", plain))


class _HeardTimer:
    def __init__(self, timer: Any, name: str, on_timer: Callable[[str, bool], None]) -> None:
        self._timer, self._name, self._on_timer = timer, name, on_timer

    def start(self, *args: Any, **kwargs: Any) -> None:
        self._on_timer(self._name, True)
        self._timer.start(*args, **kwargs)

    def stop(self, *args: Any, **kwargs: Any) -> None:
        self._timer.stop(*args, **kwargs)
        self._on_timer(self._name, False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._timer, name)


def _describe(config: Any) -> dict[str, Any]:
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    chunks = config.virtual_pipeline_model_parallel_size
    numbers = range(chunks) if chunks else [None]
    return {
        "tp": parallel_state.get_tensor_model_parallel_world_size(),
        "cp": parallel_state.get_context_parallel_world_size(),
        "dp": parallel_state.get_data_parallel_world_size(),
        "pp": stages,
        "schedule": "interleaved" if chunks else "1f1b",
        "chunks": chunks,
        "layers": tuple(
            sum(get_num_layers_to_build(config, number, stage) for number in numbers)
            for stage in range(stages)
        ),
        "model": ModelDescription(
            attention_heads=config.num_attention_heads, query_groups=config.num_query_groups
        ),
        "restart": _describe_restart(),
    }


def _describe_restart() -> RestartDescription | None:
    if (args := _training_arguments()) is None:
        return None
    return RestartDescription(
        framework="megatron",
        version=getattr(sys.modules["megatron.core"], "__version__", None),
        global_batch=args.global_batch_size,
        micro_batch_size=args.micro_batch_size,
        reshardable=_saves_reshardable(args),
        flags=tuple(word.partition("=")[0] for word in sys.argv if word.startswith("--")),
    )


def _saves_reshardable(args: Any) -> bool:
    """By default, the distributed optimizer's state loads only under the same TP and PP."""
    if getattr(args, "ckpt_format", None) != "torch_dist":
        return False
    sharded = getattr(args, "use_distributed_optimizer", False)
    return not sharded or bool(getattr(args, "dist_ckpt_optim_fully_reshardable", False))


def _iteration(default: int) -> int:
    """As Megatron's log numbers it."""
    finished = getattr(_training_arguments(), "curr_iteration", None)
    return default if finished is None else int(finished) + 1


def _training_arguments() -> Any:
    """None in a loop that uses Megatron-Core alone."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
