"""`ocl-data convert`: one subcommand per source, with that source's options."""

import dataclasses
import functools
import shlex
import typing
from typing import Any

import click
from rich.filesize import decimal as size_text

from ocl_data.cli.app import LIMIT, example, main
from ocl_data.convert import registry
from ocl_data.convert.conversion import Conversion, prepare
from ocl_data.convert.executors import Executor, available_cores
from ocl_data.convert.loading_line import overrides
from ocl_data.convert.questions import ChoiceError
from ocl_data.errors import ConfigError, StorageError
from ocl_data.storage.urls import redact
from ocl_data.types import KINDS, Kind

WORKERS = click.option(
    "--workers", type=click.IntRange(0), help="Processes. Default: one per core."
)
SCHEDULER = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead.")


def _kinds(
    ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for text in given:
        name, equals, kind = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise click.BadParameter(f"{text!r} is not NAME=KIND, as in seg=ids.")
        if kinds.setdefault(name, kind := str(Kind.parse(kind))) != kind:
            raise click.BadParameter(f"{name!r} is given as {kinds[name]} and as {kind}.")
    return kinds


KIND = click.option(
    "--kind",
    "kinds",
    metavar="NAME=KIND",
    multiple=True,
    callback=_kinds,
    help=f"What a field holds, as in seg=ids:void=255. Kinds: {', '.join(KINDS)}.",
)
_COMMON_OPTIONS = (
    click.option("--raw", metavar="DIR", help="Archives or unpacked files. Default: data/NAME."),
    click.option("--out", metavar="URL", help="Default: $DATASET_PREFIX, else outputs."),
    click.option("--splits", metavar="A,B", help="Convert only these."),
    WORKERS,
    SCHEDULER,
    KIND,
    LIMIT,
    click.option("--mirror", metavar="URL", help="Replaces scheme and host of the official URLs."),
    click.option("--no-download", is_flag=True, help="Use only what is in the raw folder."),
    click.option("--partial", is_flag=True, help="An excerpt: skip official checksums and counts."),
    click.option("--samples-per-shard", type=click.IntRange(1), help="Default: suits the dataset."),
    click.option("--overwrite", is_flag=True, help="Replace whatever is in a split's folder."),
    click.option("--dry-run", is_flag=True, help="Say what would be read, fetched and written."),
)
# Lists with commas. If one is given twice, both count.
_LISTS = "ignore", "masks", "fields", "frame_fields", "skip", "whole", "channels_first", "flip_rows"
_PICTURE_OPTIONS = {
    "exif": click.option(
        "--exif",
        type=click.Choice(["apply", "ignore"]),
        help="Whether annotations were drawn with the EXIF orientation applied.",
    ),
    "mask_values": click.option(
        "--mask-values",
        metavar="HOW",
        multiple=True,
        callback=lambda ctx, parameter, given: ";".join(given) or None,
        help="ids, binary (all but 0 is 1), threshold (from 128 up), or the colour of each id. "
        "FIELD=HOW for one field.",
    ),
}


def _run(
    name: str, /, *, workers: int | None, scheduler: str | None, dry_run: bool, **given: Any
) -> None:
    where = {key: given.pop(key) for key in ("raw", "out", "splits", "mirror", "partial", "kinds")}
    how = {key: given.pop(key) for key in ("samples_per_shard", "overwrite")}
    where["download"] = not given.pop("no_download")
    where["choices"] = {k: v for k in _PICTURE_OPTIONS if (v := given.pop(k, None)) is not None}
    executor = Executor(available_cores() if workers is None else workers, scheduler)
    unconverted: dict[str, list[str]] = {}  # The splits that each problem stops.
    any_converted = False
    for conversion in prepare(name, given, **where):
        for line in conversion.source.describe(conversion.raw):
            click.echo(click.format_filename(line))
        if dry_run:
            _print_plan(conversion)
            continue
        ready, problems = conversion.fetch()
        for split, problem in problems.items():
            unconverted.setdefault(problem, []).append(f"{ready.source.name} {split}".strip())
        if ready.splits:
            _convert(ready, executor, how)
            any_converted = True
    if unconverted:
        parts = [f"Not converted: {', '.join(s)}.\n{why}" for why, s in unconverted.items()]
        rest = "The other splits are converted and are kept when you run the command again."
        raise StorageError("\n\n".join([*parts, rest] if any_converted else parts))


def _convert(conversion: Conversion, executor: Executor, how: dict[str, Any]) -> None:
    splits = {}
    for folder, made in conversion.run(executor, **how):
        splits[made.source["split"]] = made
        size = size_text(sum(shard.size for shard in made.base.shards))
        shards = len(made.base.shards)
        click.echo(redact(f"{folder}: {made.samples} samples, {shards} shard(s), {size}"))
    for line in conversion.conclusion():
        click.echo(redact(click.format_filename(line)))
    if not conversion.source.folder and (words := overrides(conversion.prefix, splits)):
        click.echo(f"Look at it: ocl-data preview {shlex.join(words)}")
        click.echo(f"Load it: ocl_data.from_config({', '.join(map(repr, words))})")


def _print_plan(conversion: Conversion) -> None:
    raw = conversion.raw
    for file in {file.url: file for file in conversion.missing()}.values():
        size = size_text(file.size) if file.size else "size not published"
        action = "fetch by hand" if file.manual or not raw.online else "fetch"
        what = " or ".join(raw.addresses(file))
        if file.manual:  # Its `url` only gives it a name.
            what = f"{file.name} at {file.login or file.by_hand}"
        login = ", needs a login" if file.login else ""
        click.echo(redact(f"{action} {what} ({size}{login})"))
    for split in conversion.splits:
        for url in conversion.source.streams(raw, split):
            click.echo(redact(f"read {url}"))
        click.echo(redact(f"write {conversion.folder(split)}"))


def _source_option(source: type, field: dataclasses.Field[Any]) -> click.Option:
    hint = typing.get_type_hints(source)[field.name]
    kind = next(one for one in typing.get_args(hint) or [hint] if one is not type(None))
    flag = f"--{field.name.replace('_', '-')}"
    if field.name in _LISTS and kind is str and field.default is None:
        return click.Option(
            [flag],
            multiple=True,
            callback=lambda ctx, parameter, given: ",".join(given) if given else None,
            help=field.metadata.get("help"),
        )
    return click.Option(
        [f"{flag}/--no-{flag[2:]}" if kind is bool else flag],
        type=kind,
        default=field.default,
        show_default=field.default is not None,
        help=field.metadata.get("help"),
    )


class _Sources(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        ctx.meta["typed"] = ["ocl-data", "convert", *args]
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ChoiceError as error:
            raise ConfigError(redact(error.with_command(ctx.meta["typed"]))) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(registry.all_sources())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        sources = registry.find(cmd_name)
        splits = ", ".join(dict.fromkeys(split for s in sources for split in s.splits if split))
        own = {f.name: _source_option(s, f) for s in sources for f in dataclasses.fields(s)}
        command = click.Command(
            cmd_name,
            callback=functools.partial(_run, cmd_name),
            params=list(own.values()),
            help=f"{sources[0].__doc__}\n\n" + (splits and f"Splits: {splits}."),
            epilog=example(f"ocl-data convert {cmd_name} {sources[0].example}".strip()),
        )
        asked = (_PICTURE_OPTIONS[name] for name in sources[0].picture_options)
        for add_option in (*asked, *_COMMON_OPTIONS):
            add_option(command)
        return command


@main.group(
    cls=_Sources,
    subcommand_metavar="NAME [OPTIONS]",
    epilog=example("ocl-data convert coco --splits train,val", "ocl-data convert movi_c --help"),
)
def convert() -> None:
    """Download a dataset and convert it to shards. Run it again to resume."""
