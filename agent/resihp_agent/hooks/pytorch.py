"""For a plain PyTorch loop: `attach(model, optimizer)`, and change nothing else."""

import threading
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data.dataloader import _BaseDataLoaderIter

from resihp_agent.hooks.passes import Hook, PassWatcher, when_backward_ends
from resihp_agent.recorder import Recorder
from resihp_agent.recorder.containment import contained


def attach(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    job: str | None = None,
    *,
    first_step: int = 0,
    **options: Any,
) -> Recorder:
    """Record each `optimizer.step()` as a step. `options` are those of `Recorder`."""
    recorder = Recorder(job, **options)
    recorder.step_number = first_step
    loop = LoopWatcher(recorder)
    loop.watch_model(model)
    loop.watch_optimizer(optimizer)
    return recorder


class LoopWatcher:
    """Follows a loop without a pipeline: micro-batches one by one, then the optimizer."""

    def __init__(self, recorder: Recorder) -> None:
        self.link = recorder.link
        self._recorder = recorder
        self._backward_passes = 0
        self._passes_last_step: int | None = None

    @contained
    def watch_model(self, model: torch.nn.Module) -> None:
        if isinstance(model, DistributedDataParallel):
            # It may wait for other ranks before it calls the model, to broadcast buffers.
            self._recorder.on_close(model.register_forward_pre_hook(Hook(self._before_ddp)).remove)
            model = model.module
        PassWatcher(self._recorder, model, self._after_backward)
        self._watch_loaders()

    @contained
    def watch_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        recorder = self._recorder
        before = optimizer.register_step_pre_hook(Hook(lambda *_: recorder.enter("optimizer")))
        after = optimizer.register_step_post_hook(Hook(lambda *_: self.end_step()))
        recorder.on_close(before.remove)
        recorder.on_close(after.remove)

    def end_step(self) -> None:
        self._passes_last_step, self._backward_passes = self._backward_passes, 0
        self._recorder.end_step()

    def _before_ddp(self, model: DistributedDataParallel, _args: Any) -> None:
        if model.modules_buffers and torch.is_grad_enabled():
            self._recorder.enter("waiting")

    @contained
    def _after_backward(self) -> None:
        self._backward_passes += 1
        if self._recorder.world_size == 1:
            self._recorder.enter("gap")
            return
        self._recorder.enter("exchange")
        # After a step's last pass the loop may exchange gradients itself, so stay in that phase.
        if self._backward_passes != self._passes_last_step:
            when_backward_ends(lambda: self._recorder.enter("gap"))

    def _watch_loaders(self) -> None:
        """PyTorch has no hook for this, so wrap the method through which every DataLoader goes."""
        recorder, fetch = self._recorder, _BaseDataLoaderIter.__next__
        training_thread = threading.get_ident()

        def timed_fetch(iterator: _BaseDataLoaderIter) -> Any:
            paused = recorder.activity in ("evaluation", "checkpoint")
            if paused or threading.get_ident() != training_thread:
                return fetch(iterator)
            with recorder.phase("data"):
                return fetch(iterator)

        _BaseDataLoaderIter.__next__ = timed_fetch  # type: ignore[method-assign,assignment]
        recorder.on_close(lambda: setattr(_BaseDataLoaderIter, "__next__", fetch))
