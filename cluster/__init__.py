"""Jobs, nodes and their records: ingest, access, commands, liveness and retention."""
