"""For the Hugging Face Trainer: `Trainer(..., callbacks=[ResihpCallback()])`."""

from typing import Any

from transformers import TrainerCallback

from resihp_agent import environment
from resihp_agent.hooks.pytorch import LoopWatcher
from resihp_agent.recorder import Recorder


class ResihpCallback(TrainerCallback):  # type: ignore[misc]
    """Steps are numbered as in the Trainer's log. `options` are those of `Recorder`."""

    recorder: Recorder  # from the start of training

    def __init__(self, job: str | None = None, **options: Any) -> None:
        self._job, self._options = job, options

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.recorder = Recorder(self._job, **(_describe(args) | self._options))
        self.recorder.step_number = state.global_step + 1
        self._loop = LoopWatcher(self.recorder)
        self._loop.watch_model(kwargs["model"])

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.recorder.step_number = state.global_step + 1

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.recorder.enter("optimizer")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loop.end_step()
        self._follow(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follow(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follow(control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follow(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.recorder.close()

    def _follow(self, control: Any) -> None:
        """No event opens an evaluation or a save, but the flags say which comes next."""
        if not hasattr(self, "recorder"):  # an evaluation with no training
            return
        if control.should_evaluate:
            self.recorder.enter("evaluation")
        elif control.should_save:
            self.recorder.enter("checkpoint")
        elif self.recorder.activity != "gap":
            self.recorder.enter("gap")


def _describe(args: Any) -> dict[str, Any]:
    parallelism = getattr(args, "parallelism_config", None)
    tp, cp = (getattr(parallelism, name, None) or 1 for name in ("tp_size", "cp_size"))
    replicas = max(1, environment.rank_and_world_size()[1] // (tp * cp))
    return {"tp": tp, "cp": cp, "micro_batches": args.gradient_accumulation_steps * replicas}
