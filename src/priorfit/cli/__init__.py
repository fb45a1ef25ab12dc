"""The `priorfit` command.

Each command is a package, registered in `process.py`. The module that defines its options imports
nothing heavy, and imports `run.py` only when the command runs, so that `--help` is fast.
"""

from priorfit.cli.process import main

__all__ = ["main"]
