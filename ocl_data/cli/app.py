"""The `ocl-data` command group, and how it reports errors."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from ocl_data.errors import OclDataError, suggest


@contextmanager
def plain_errors() -> Iterator[None]:
    """Report bad input in one message, without a traceback unless OCL_DATA_DEBUG is set."""
    try:
        yield
    except KeyboardInterrupt:
        click.echo(
            "\nStopped. Finished work is kept, and the same command goes on from it.", err=True
        )
        sys.exit(130)
    except BrokenPipeError:
        raise
    except (OclDataError, OSError) as error:
        if os.environ.get("OCL_DATA_DEBUG"):
            raise
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)


def example(*lines: str) -> str:
    """An epilog that click does not wrap."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order of their definition, not sorted.

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in self.commands:
            ctx.fail(f"There is no command {cmd_name!r}.{suggest(cmd_name, self.commands)}")
        return self.commands[cmd_name]

    def invoke(self, ctx: click.Context) -> Any:
        with plain_errors():
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=example("ocl-data convert shapes", "ocl-data info outputs/shapes/train"),
)
@click.version_option(package_name="ocl_data")
def main() -> None:
    """Convert vision datasets to WebDataset shards, and look at, check and change them."""
    log = logging.getLogger("ocl_data")
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    if "" not in sys.path:
        sys.path.append("")  # So that functions and targets may live in the current folder.
