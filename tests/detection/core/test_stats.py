import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from detection.core import stats

ROWS = st.lists(
    st.tuples(st.floats(-5, 5) | st.just(np.nan), st.integers(0, 3), st.booleans()), min_size=1
)


@given(ROWS)
def test_peer_medians_leave_out_the_row_itself_and_untrusted_rows(rows):
    values, labels, trusted = map(np.array, zip(*rows, strict=True))
    expected = []
    for row, label in enumerate(labels):
        others = (labels == label) & (np.arange(len(rows)) != row) & ~np.isnan(values)
        if trusted[row] or (others & trusted).any():
            others &= trusted
        expected.append(np.median(values[others]) if others.any() else np.nan)
    np.testing.assert_allclose(stats.peer_medians(values, labels, trusted), expected)
