"""A data-parallel job that reports to resihp and takes up new shares of its batch while it runs.

With a server and a node daemon running (see docs/connecting.md):

    torchrun --standalone --nproc-per-node 4 examples/data_parallel.py --slow-rank 1

Each process is paced to a share of a core, so that it behaves like a small dedicated device. From
step 30 rank 1 gets half of that. Approve the proposal, and watch the tokens per second recover.
"""

import argparse
import json
import random
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from resihp_agent.pacing import Pacer
from resihp_agent.recorder import Recorder, Shares

VOCABULARY, WIDTH, HEADS, LAYERS = 64, 64, 2, 2
PACK_TOKENS = 384  # in each micro-batch


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: Tensor, lengths: list[int]) -> Tensor:
        projected = self.project(hidden).view(1, PACK_TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        attended = [
            functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            for query, key, value in projected.split(lengths, dim=3)
        ]
        hidden = hidden + self.merge(torch.cat(attended, dim=2)[0].transpose(0, 1).flatten(1))
        output: Tensor = hidden + self.feed_forward(hidden)
        return output


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, lengths: list[int]) -> Tensor:
        """The mean loss of predicting each next token."""
        hidden = self.embed(tokens[:-1])
        for block in self.blocks:
            hidden = block(hidden, lengths)
        return functional.cross_entropy(self.head(hidden), tokens[1:])


def build() -> tuple[Transformer, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = Transformer()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def micro_batch(step: int, index: int) -> tuple[Tensor, list[int]]:
    """Sequences of varied length in one pack. It is the same whichever rank asks for it."""
    dice = random.Random(f"{step}/{index}")
    lengths: list[int] = []
    while room := PACK_TOKENS - sum(lengths):
        lengths.append(min(room, 32 + int(dice.lognormvariate(4.3, 0.9))))
    strides = torch.tensor(dice.choices((1, 2, 3), (6, 3, 1), k=PACK_TOKENS + 1))
    return strides.cumsum(0) % VOCABULARY, lengths


def sum_over_replicas(model: nn.Module, loss: Tensor) -> float:
    """Add up the gradients and the loss in one collective. A replica may have had no work."""
    parameters = list(model.parameters())
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    flat = nn.utils.parameters_to_vector([*gradients, loss])
    dist.all_reduce(flat)
    for parameter, part in zip(
        parameters, flat[:-1].split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = part.view_as(parameter)
    return flat[-1].item()


def train(options: argparse.Namespace) -> None:
    model, optimizer = build()
    pacer = Pacer(options.share or None)
    recorder = Recorder(options.job)
    shares = Shares(recorder, options.micro_batches)

    for step in range(options.steps):
        if pacer.share and step == options.slow_from and recorder.rank == options.slow_rank:
            pacer.share /= options.slowdown
        started, loss = time.perf_counter(), torch.zeros(())
        with recorder.step(step):
            for index in shares.agree():
                with recorder.phase("data"):
                    tokens, lengths = micro_batch(step, index)
                with recorder.forward(lengths), pacer.paced():
                    part = model(tokens, lengths) / options.micro_batches
                with recorder.backward(), pacer.paced():
                    part.backward()
                loss += part.detach()
            with recorder.phase("exchange"):
                total_loss = sum_over_replicas(model, loss)
            with recorder.phase("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
        if recorder.rank == 0:
            tokens_per_s = options.micro_batches * PACK_TOKENS / (time.perf_counter() - started)
            line = {"step": step, "loss": total_loss, "tokens_per_s": round(tokens_per_s)}
            print(json.dumps(line | {"shares": shares.counts}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="A small job that resihp can rebalance.")
    parser.add_argument("--job", help="its name on the dashboard")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--micro-batches", type=int, default=16, help="in the global batch")
    parser.add_argument("--share", type=float, default=0.1, help="of a core; 0 turns pacing off")
    parser.add_argument("--slow-rank", type=int)
    parser.add_argument("--slow-from", type=int, default=30, metavar="STEP")
    parser.add_argument("--slowdown", type=float, default=2.0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
