"""`python -m rungway`, which lets a debugger or a profiler start the command line."""

from rungway.cli.main import main

main()
