from cluster.core.rate import BURST_S, RateLimit


def test_a_burst_is_allowed_and_then_the_steady_rate():
    limit = RateLimit(per_s=5)
    assert sum(limit.allows(100.0) for _ in range(1_000)) == 5 * BURST_S
    assert sum(limit.allows(102.0) for _ in range(1_000)) == 10
    assert sum(limit.allows(1e6) for _ in range(1_000)) == 5 * BURST_S
