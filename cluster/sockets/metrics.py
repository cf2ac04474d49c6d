"""This process's share of ingest, for /metrics."""

from prometheus_client import Counter, Gauge, Histogram

SOCKETS = Gauge("resihp_agent_sockets", "Open agent sockets")
WAITING_BYTES = Gauge("resihp_ingest_waiting_bytes", "Batches that wait for the next commit")
REFUSALS = Counter("resihp_ingest_refusals", "Frames that were refused")
COMMIT_SECONDS = Histogram("resihp_ingest_commit_seconds", "Time to store one round of batches")
