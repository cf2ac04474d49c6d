"""Document lengths, packed into sequences."""

import gzip
from pathlib import Path

import numpy as np

from cluster.core.timeline import Floats, Ints

PACKS = 4_096


def read_lengths(reference: Path, name: str) -> Ints:
    with gzip.open(reference / "data" / "lengths" / f"{name}.txt.gz", "rt") as lines:
        return np.array([int(line) for line in lines if line.strip()])


def lognormal_lengths(median: float, sigma: float = 1.1) -> Ints:
    """A stand-in for tests that run without the reference data."""
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, 20_000)
    return lengths.astype(np.int64) + 1


def pack(lengths: Ints, sequence: int, padded: bool = True) -> Floats:
    """Rows of tokens and sum of squared lengths. Documents are cut where a sequence ends.

    Unless `padded`, each sequence drops its last, cut document, so token counts vary.
    """
    draws = int(1.2 * PACKS * sequence / lengths.mean()) + 1_000
    ends = np.random.default_rng(0).choice(lengths, draws).cumsum()
    cuts = np.union1d(ends[ends < PACKS * sequence], np.arange(PACKS + 1) * sequence)
    pieces, owner = np.diff(cuts).astype(np.float64), cuts[:-1] // sequence
    if not padded:
        pieces[(cuts[1:] % sequence == 0) & (pieces < sequence / 2)] = 0
    return np.stack([np.bincount(owner, pieces), np.bincount(owner, pieces**2)], axis=1)
