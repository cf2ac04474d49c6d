"""A simulated job that streams through real agents."""
