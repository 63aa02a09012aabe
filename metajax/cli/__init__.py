"""The `metajax` command, and the set-up that it shares with the experiments."""
