"""One module for each subcommand of `resihp`."""
