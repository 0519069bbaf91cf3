"""The `ocl-data` command. Modules here parse arguments and print; the logic lives below."""

from ocl_data.cli.app import main

__all__ = ["main"]
