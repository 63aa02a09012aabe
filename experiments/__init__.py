"""One command for each benchmark: `python -m experiments.omniglot --help`."""
