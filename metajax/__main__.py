"""`python -m metajax`, the same as the `metajax` command."""

from metajax.cli.main import main

main()
