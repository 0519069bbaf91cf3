"""The command group, which imports a command only when it is asked for."""

import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from ocl_data.errors import OclDataError, suggest

_COMMANDS = {
    "convert": "convert",
    **dict.fromkeys(("list", "info", "preview", "profile"), "look"),
    **dict.fromkeys(("get", "verify", "index", "derive", "log", "compact"), "maintain"),
    "migrate": "migrate",
}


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


def options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Several click options as one decorator."""

    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            ctx.fail(f"There is no command {cmd_name!r}.{suggest(cmd_name, _COMMANDS)}")
        module = importlib.import_module(f"ocl_data.cli.{_COMMANDS[cmd_name]}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)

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
