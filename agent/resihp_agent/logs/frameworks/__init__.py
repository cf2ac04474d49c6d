"""One parser for each framework's log lines. A log may mix several."""
