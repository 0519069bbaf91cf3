"""`ocl-data get`, `verify`, `index`, `derive`, `precompute`, `log`, `compact` and `migrate`."""

import sys
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal as size_text

import ocl_data
from ocl_data.cli.app import example, main
from ocl_data.cli.convert import KIND, SCHEDULER, WORKERS
from ocl_data.convert.executors import Executor, available_cores
from ocl_data.shards import manifest
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.locations import Finder
from ocl_data.shards.read.stored import trace
from ocl_data.shards.read.verify import verify as check
from ocl_data.shards.view import open_catalog
from ocl_data.storage import RangeReader, urls
from ocl_data.storage.store import Store
from ocl_data.types import Kind

_SHARDS = click.argument("shards", nargs=-1, required=True)


def _names(ctx: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


@main.command(epilog=example("ocl-data get outputs/movi_c/train 0000007_22 --out sample"))
@click.argument("shards")
@click.argument("key")
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write its files here.")
def get(shards: str, key: str, out: Path | None) -> None:
    """Show where a sample came from, and write its stored files."""
    found = list(trace(open_catalog(shards, Store(), Limits()), key, RangeReader(Store())))
    for number, sample in enumerate(found):
        click.echo(f"Sample {sample.key} is in {urls.redact(sample.shard)}")
        source = sample.source and f" ({sample.source})"
        click.echo(f"From: {sample.origin or 'not recorded'}{source}")
        for name, data in sample.files.items():
            # A key in another program's tar may be an absolute path, or lead upwards.
            inside = (part for part in name.split("/") if part != "..")
            path = Path(out or "", str(number) if len(found) > 1 else "", *inside)
            if out is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            click.echo(f"  {path} ({size_text(len(data))})")
        for column in sample.stale:
            click.echo(f"  Its row of the column {column} is stale, and is left out.")


@main.command(epilog=example("ocl-data verify outputs/coco2017/train outputs/coco2017/val"))
@_SHARDS
def verify(shards: tuple[str, ...]) -> None:
    """Check every checksum, and name each damaged shard and sample."""
    verdicts = list(check(shards, Store()))
    for verdict in verdicts:
        for problem in verdict.problems:
            click.echo(f"{verdict.url}: {problem}")
    if unindexed := sum(not verdict.indexed for verdict in verdicts):
        click.echo(f"{unindexed} shard(s) have no index and so no checksums; they were decoded.")
    damaged = sum(bool(verdict.problems) for verdict in verdicts)
    click.echo(f"{damaged} of {len(verdicts)} shard(s) are damaged.")
    sys.exit(1 if damaged else 0)


@main.command(
    epilog=example(
        "ocl-data index 's3://bucket/train/{000..127}.tar'",
        "ocl-data index outputs/clevrer/train",
        "ocl-data index outputs/mine/train --kind rgb=image --kind seg=ids",
    )
)
@_SHARDS
@click.option(
    "--videos",
    metavar="A,B",
    callback=_names,
    help="The fields that get packet tables, or '' for none. Default: all video files but GIFs.",
)
@KIND
@WORKERS
@SCHEDULER
def index(
    shards: tuple[str, ...],
    videos: list[str] | None,
    kinds: dict[str, str],
    workers: int | None,
    scheduler: str | None,
) -> None:
    """Index another program's tars or a split's video files, or declare kinds. No tar changes."""
    from ocl_data.columns.indexing import index_split

    store, folders = Store(), dict[str, list[str]]()
    for url in map(str, Finder(store, manifests=False).find(shards)):
        folders.setdefault(urls.parent(url), []).append(url)
    executor = Executor(available_cores() if workers is None else workers, scheduler)
    declared = {field: Kind.parse(kind) for field, kind in kinds.items()}
    fields = videos and list(filter(None, videos))
    for folder, files in folders.items():
        made = index_split(store, folder, files, executor, fields, declared)
        click.echo(f"{urls.redact(folder)}: {made.samples} samples in {len(files)} shard(s)")
        if kinds:
            click.echo(f"Kinds: {', '.join(f'{f}={kind}' for f, kind in made.kinds.items())}")
        for field in sorted(set(made.base.video_members.values())):
            click.echo(f"The field {field} has packet tables. Name it in `fields` to read frames.")


@main.command(
    epilog=example(
        "ocl-data derive outputs/mine/train small reencoded_256",
        "ocl-data derive outputs/mine/train area my_module:area --fields mask --version v1",
        "ocl-data derive outputs/mine/train area --drop",
    )
)
@click.argument("shards")
@click.argument("name")
@click.argument("transform", required=False)
@click.option("--fields", metavar="A,B", callback=_names, help="What the transform reads.")
@click.option("--version", metavar="TEXT", help="Under an equal version, rows are reused.")
@click.option("--refresh", is_flag=True, help="Renew the stale rows.")
@KIND
@click.option("--drop", is_flag=True, help="Remove the column instead.")
@click.option("--batch-size", type=int, help="Hand the function batches of this size.")
@click.option("--device", help="Move batches here, such as cuda.")
@click.option("--frame-fields", metavar="A,B", callback=_names, help="New fields that are videos.")
@click.option("--aligned-with", metavar="FIELD", help="The image that the new fields lie over.")
@WORKERS
@SCHEDULER
def derive(
    shards: str, name: str, transform: str | None, drop: bool, workers: int | None, **given: Any
) -> None:
    """Store new fields as the column NAME of a split.

    TRANSFORM is module:function, a YAML chain, or a shipped chain that `ocl-data list` shows.
    """
    if drop == (transform is not None):
        raise click.UsageError("Give either TRANSFORM or --drop.")
    if transform is None:
        fingerprint = ocl_data.drop_column(shards, name)
    else:
        default = 0 if given["device"] else available_cores()  # One model on a device is enough.
        workers = default if workers is None else workers
        fingerprint = ocl_data.derive(shards, name, transform, workers=workers, **given)
    click.echo(f"{urls.redact(shards)}: now {fingerprint}")


@main.command(
    epilog=example(
        "ocl-data precompute dataset=coco recipe=spot_coco",
        "ocl-data precompute dataset=coco recipe=spot_coco encoder=dino_vitb16",
        "ocl-data precompute dataset=movi_c recipe=videosaur_movi --dry-run",
    )
)
@click.argument("overrides", nargs=-1, required=True)
@click.option("--device", help="Where an encoder runs. By default on a GPU, if there is one.")
@click.option("--dry-run", is_flag=True, help="Only say how much room it needs.")
@click.option("--drop", is_flag=True, help="Delete the config's columns instead.")
@WORKERS
@SCHEDULER
def precompute(overrides: tuple[str, ...], workers: int | None, **given: Any) -> None:
    """Decode and resize once, for all splits of a config. Its loaders then read the result.

    OVERRIDES are those of your training run. The batches stay the same, bit for bit.
    """
    workers = available_cores() if workers is None else workers
    ocl_data.precompute(*overrides, workers=workers, **given)


@main.command(epilog=example("ocl-data log outputs/coco2017/train"))
@click.argument("shards")
def log(shards: str) -> None:
    """List a split's versions with their fingerprints, the newest first."""
    folder = urls.normalise(shards)
    newest = manifest.require(Store(), folder)
    for version in reversed(manifest.history(Store(), folder, newest)):
        gone = "  (compacted away)" if version.version < newest.oldest else ""
        time = f"{version.time[:19]:19}"
        click.echo(
            f"{version.version:3}  {version.fingerprint}  {time}  "
            f"{version.samples} samples  {version.change}{gone}"
        )


@main.command(epilog=example("ocl-data compact outputs/coco2017/train"))
@click.argument("shards")
def compact(shards: str) -> None:
    """Write updates into the plain shard-NNNNNN.tar files, and free all earlier versions."""
    click.echo(f"{urls.redact(shards)}: freed {size_text(max(ocl_data.compact(shards), 0))}")


@main.command(epilog=example("ocl-data migrate configs", "ocl-data migrate configs --write"))
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--write", is_flag=True, help="Apply the changes instead of only showing them.")
@click.option("--folders", is_flag=True, help="Name split folders, for data that you convert anew.")
def migrate(path: Path, write: bool, folders: bool) -> None:
    """Rewrite OCLF configs, a file or a folder, for ocl_data."""
    from ocl_data.config.migrate import migrations

    looked_at = migrations(path, folders)
    found = [migration for migration in looked_at if migration.after != migration.before]
    for migration in found:
        click.echo(migration.diff())
        if write:
            migration.write()
    for reason in dict.fromkeys(reason for migration in found for reason in migration.reasons):
        click.echo(f"Why: {reason}", err=True)
    for left in (left for migration in looked_at for left in migration.left):
        click.echo(f"Left as it is: {left}", err=True)
    done = "changed" if write else "would change; apply with --write"
    click.echo(f"{len(found)} file(s) {done}." if found else "Nothing to change.", err=True)
