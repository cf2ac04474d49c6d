"""Expected step times, verdicts and incidents."""
