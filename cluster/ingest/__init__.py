"""From records and heartbeats to rows."""
