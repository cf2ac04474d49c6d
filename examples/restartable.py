"""A data-parallel job that saves when it is signalled, and resumes on any number of replicas.

Run it under `resihp-agent supervise torchrun`, as docs/restarts.md shows. Each process is paced to
a share of a core, and the ranks of --slow-node get less. Approve the proposal, and the job saves
and comes back without that node. The losses are those of an undisturbed run.
"""

import argparse
import json
import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from resihp_agent.atomic import write_atomically
from resihp_agent.pacing import Pacer
from resihp_agent.recorder import Recorder

WIDTH, ROWS = 256, 256
TRACKER = "latest_checkpointed_iteration.txt"  # Megatron's convention, which the executors know


def micro_batch(step: int, index: int) -> tuple[Tensor, Tensor]:
    """The same whichever rank asks for it."""
    inputs = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(step * 4096 + index))
    return inputs, inputs.roll(1, dims=1).tanh()


def save(model: nn.Module, step: int, folder: Path) -> None:
    """The tracker comes last, so that it only ever names a whole checkpoint."""
    if dist.get_rank() == 0:
        (folder / f"iter_{step:07d}").mkdir(parents=True, exist_ok=True)
        save_file(model.state_dict(), folder / f"iter_{step:07d}" / "model.safetensors")
        write_atomically(folder / TRACKER, str(step).encode())
    dist.barrier()


def resume(model: nn.Module, folder: Path) -> int:
    """Returns the number of steps already done."""
    if not (folder / TRACKER).exists():
        return 0
    step = int((folder / TRACKER).read_text())
    model.load_state_dict(load_file(folder / f"iter_{step:07d}" / "model.safetensors"))
    return step


def update(model: nn.Module, loss: Tensor, stop: bool) -> tuple[float, bool]:
    """One collective sums the gradients and the loss, and stops all ranks on the same step."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    flat = nn.utils.parameters_to_vector([*gradients, loss, torch.tensor(float(stop))])
    dist.all_reduce(flat)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(weights - flat[:-2], model.parameters())
    model.zero_grad()
    return flat[-2].item(), bool(flat[-1])


def train(options: argparse.Namespace, asked_to_stop: threading.Event) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    done = resume(model, options.checkpoint_dir)
    rank, replicas = dist.get_rank(), dist.get_world_size()
    recorder = Recorder(
        adapts="restart",
        micro_batches=options.micro_batches,
        restart={"global_batch": options.micro_batches, "checkpoint_s": 1, "relaunch_s": 15},
    )
    pacer = Pacer(options.share or None)
    on_slow_node = options.slow_node and options.slow_node == os.environ.get("RESIHP_NODE")

    for step in range(done + 1, options.steps + 1):
        if pacer.share and on_slow_node and step >= options.slow_from:
            pacer.share = options.share / options.slowdown
        loss = torch.zeros(())
        with recorder.step(step):
            for index in range(rank, options.micro_batches, replicas):
                with recorder.phase("data"):
                    inputs, targets = micro_batch(step, index)
                with recorder.forward([ROWS]), pacer.paced():
                    part = (model(inputs) - targets).square().mean() / options.micro_batches
                with recorder.backward(), pacer.paced():
                    part.backward()
                loss += part.detach()
            with recorder.phase("exchange"):
                total_loss, stop = update(model, loss, asked_to_stop.is_set())
            if stop or step % options.save_every == 0:
                with recorder.phase("checkpoint"):
                    save(model, step, options.checkpoint_dir)
        if rank == 0:
            print(json.dumps({"step": step, "loss": total_loss, "replicas": replicas}), flush=True)
        if stop:
            break


def main() -> None:
    parser = argparse.ArgumentParser(description="A small job that resihp can relaunch.")
    parser.add_argument("--checkpoint-dir", type=Path, required=True)
    parser.add_argument("--save-every", type=int, default=200, metavar="STEPS")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--micro-batches", type=int, default=6, help="in the global batch")
    parser.add_argument("--share", type=float, default=0.1, help="of a core; 0 turns pacing off")
    parser.add_argument("--slow-node", metavar="NAME", help="as in RESIHP_NODE")
    parser.add_argument("--slow-from", type=int, default=30, metavar="STEP")
    parser.add_argument("--slowdown", type=float, default=4.0)
    options = parser.parse_args()
    asked_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    train(options, asked_to_stop)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
