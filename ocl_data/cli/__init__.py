"""The `ocl-data` command. Modules here only parse arguments and print.

They import torch and Hydra inside the commands that need them, so that the others start quickly.
"""

# Importing these adds their commands to `main`.
from ocl_data.cli import convert, copy, listing, look, maintain, score, stats  # noqa: F401
from ocl_data.cli.app import main

__all__ = ["main"]
