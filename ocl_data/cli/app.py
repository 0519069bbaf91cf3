"""The `ocl-data` command group, and how it reports errors."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import click

from ocl_data.errors import ConfigError, OclDataError, printable, redact, require_known, suggest
from ocl_data.runtime.terminal import PlainFormatter, PlainOutput
from ocl_data.shards import limits
from ocl_data.storage.store import parse_size

_READ_NO_SAMPLES = ("datasets", "list", "log", "migrate")
_PATH_FIXES: dict[type, str] = {
    FileExistsError: "Name a folder, not a file.",
    NotADirectoryError: "A part of this path is a file. Name a folder.",
    IsADirectoryError: "Name a file, not a folder.",
    PermissionError: "Change its permissions, or name another place.",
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
        click.echo(f"Error: {printable(redact(_message(error)))}", err=True)
        sys.exit(1)


def _message(error: Exception) -> str:
    if not (isinstance(error, OSError) and error.filename and error.strerror):
        return str(error)
    return f"{error.filename}: {error.strerror}. {_PATH_FIXES.get(type(error), '')}".strip()


def example(*lines: str) -> str:
    """An epilog that click does not wrap."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def _apply_limits(ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> None:
    flags = {}
    for text in given:
        name, _, value = text.partition("=")
        require_known("--limit", [name], limits.DEFAULTS)
        flags[name] = 0
        with suppress(ConfigError):
            flags[name] = parse_size(value)
        if flags[name] <= 0:
            raise click.BadParameter(f"{text!r} needs a number above zero, such as 200 or 500M.")
    ctx.find_root().with_resource(limits.flags_applied(flags))


LIMIT = click.option(
    "--limit",
    metavar="NAME=N",
    multiple=True,
    expose_value=False,
    callback=_apply_limits,
    help="Change member_bytes, image_pixels or json_depth, as in image_pixels=500M.",
)


class _Commands(click.Group):
    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        if cmd.name not in _READ_NO_SAMPLES and not isinstance(cmd, click.Group):
            LIMIT(cmd)
        super().add_command(cmd, name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order of their definition, not sorted.

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in self.commands:
            ctx.fail(f"There is no command {cmd_name!r}.{suggest(cmd_name, self.commands)}")
        return self.commands[cmd_name]

    def invoke(self, ctx: click.Context) -> Any:
        output: Any = PlainOutput(sys.stdout)
        with plain_errors(), redirect_stdout(output):
            try:
                return super().invoke(ctx)
            except click.ClickException as error:  # It may quote an argument.
                error.message = printable(redact(error.message))  # type: ignore[misc]
                raise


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
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(PlainFormatter())
    log.setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    if "" not in sys.path:
        sys.path.append("")  # So that functions and targets may live in the current folder.
