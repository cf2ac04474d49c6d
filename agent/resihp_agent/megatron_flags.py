"""A layout as Megatron's flags. The server shows these, and the torchrun executor applies them."""

from collections.abc import Sequence

LAYOUT_FLAG = "--pipeline-model-parallel-layout"
# Megatron refuses these beside a layout string, or beside a depth that they do not divide into.
SPLIT_FLAGS = (
    LAYOUT_FLAG,
    "--decoder-first-pipeline-num-layers",
    "--decoder-last-pipeline-num-layers",
    "--account-for-embedding-in-pipeline-split",
    "--account-for-loss-in-pipeline-split",
    "--num-layers-per-virtual-pipeline-stage",
    "--num-virtual-stages-per-pipeline-rank",
)
# These would start the step count and the optimizer afresh, instead of resuming.
FRESH_START_FLAGS = ("--finetune", "--no-load-optim", "--no-load-rng")
# A layout string would have to place these layers, and a job does not tell us how.
UNSPLITTABLE_FLAGS = ("--hybrid-layer-pattern", "--hybrid-override-pattern", "--mtp-num-layers")


def layout_string(layers: Sequence[int]) -> str:
    """`layers` has the decoder layers of each chunk, in model order."""
    return "E" + "|".join(f"t*{count}" if count else "" for count in layers) + "L"


def layout_flags(tp: int, pp: int, layers: Sequence[int]) -> dict[str, str]:
    """To set. With any `layers`, SPLIT_FLAGS must go. DP follows from the number of ranks."""
    flags = {"--tensor-model-parallel-size": str(tp), "--pipeline-model-parallel-size": str(pp)}
    if len(layers) > pp or len(set(layers)) > 1:
        flags[LAYOUT_FLAG] = layout_string(layers)
    return flags


def flag_name(argument: str) -> str:
    return argument.partition("=")[0]


def rewrite(command: Sequence[str], remove: Sequence[str], add: dict[str, str]) -> list[str]:
    """The command without the flags to remove and their values, and with the others set."""
    kept, dropping = [], False
    for argument in command:
        if argument.startswith("-"):
            dropping = flag_name(argument) in (*remove, *add)
        if not dropping:
            kept.append(argument)
    return kept + [word for flag in add.items() for word in flag]
