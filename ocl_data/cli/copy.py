"""`ocl-data copy`."""

import click
from rich.filesize import decimal as size_text

import ocl_data
from ocl_data.cli.app import example, main
from ocl_data.shards import manifest
from ocl_data.storage import Store, urls


def _listed(
    ctx: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> list[str] | None:
    names = [name.strip() for text in given for name in text.split(",")]
    if given and not any(names):
        raise click.BadParameter("it names nothing.")
    return list(filter(None, names)) or None


@main.command(
    epilog=example("ocl-data copy s3://lab/coco2017/val sample/val --take 100 --fields image")
)
@click.argument("shards")
@click.argument("out")
@click.option("--keys", metavar="A,B", multiple=True, callback=_listed, help="Only these samples.")
@click.option("--fields", metavar="A,B", multiple=True, callback=_listed, help="Only these fields.")
@click.option("--take", type=click.IntRange(1), metavar="N", help="Only the first N samples.")
@click.option("--overwrite", is_flag=True, help="Replace whatever split is in OUT.")
def copy(
    shards: str,
    out: str,
    keys: list[str] | None,
    fields: list[str] | None,
    take: int | None,
    overwrite: bool,
) -> None:
    """Copy a part of a split as it is stored, with its kinds, class names and columns."""
    ocl_data.copy(shards, out, keys=keys, fields=fields, take=take, overwrite=overwrite)
    made = manifest.require(Store(), urls.normalise(out))
    size = size_text(sum(shard.size for one in made.all_layers.values() for shard in one.shards))
    click.echo(urls.redact(f"{out}: {made.samples} samples, {size}"))
