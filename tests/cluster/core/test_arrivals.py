from hypothesis import given
from hypothesis import strategies as st

from cluster.core.arrivals import Arrivals
from cluster.core.step_table import build_table
from tests.support.sockets import blocks, step


def record(rank, sending):
    return step(
        rank=rank,
        step_s=sending + 1,
        micro_batches=[{"tokens": rank}] * (rank % 3),
        links=[{"peer": 0, "transfer_s": sending}],
    )


@given(st.lists(st.sets(st.integers(0, 20), min_size=1), min_size=1, max_size=6))
def test_each_rank_is_kept_once_as_it_was_first_sent(sendings):
    bitmap, kept, first = b"", [], {}
    for sending, ranks in enumerate(sendings):
        arrivals = Arrivals(bitmap)
        arrivals.add(*blocks(*(record(rank, sending) for rank in ranks)))
        assert arrivals.new_records == len(ranks - first.keys())
        bitmap, kept = arrivals.bitmap, kept + arrivals.new_blocks
        first = dict.fromkeys(ranks, sending) | first

    table, ranks = build_table(kept), sorted(first)
    assert int.from_bytes(bitmap, "little") == sum(1 << rank for rank in ranks)
    assert table.by_rank["step_s"].tolist() == [first[rank] + 1 for rank in ranks]
    assert table.by_micro_batch["tokens"].tolist() == [r for r in ranks for _ in range(r % 3)]
    assert table.links.tolist() == [[rank, 0, first[rank]] for rank in ranks]
