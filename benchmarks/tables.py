"""Markdown tables, ready for the docs."""

from collections.abc import Iterable, Sequence


def print_row(cells: Iterable[object]) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_head(titles: Sequence[str]) -> None:
    print()
    print_row(titles)
    print("|---" * len(titles) + "|")
