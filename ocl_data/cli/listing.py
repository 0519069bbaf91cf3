"""`ocl-data datasets` and `list`."""

import json
import textwrap
from typing import TYPE_CHECKING

import click
from rich.filesize import decimal as size_text

from ocl_data.cli.app import example, main
from ocl_data.cli.look import print_table
from ocl_data.convert.conversion import default_prefix
from ocl_data.storage import urls

if TYPE_CHECKING:
    from ocl_data.inspect.listing import Dataset


def _download(dataset: "Dataset") -> str:
    if dataset.download_bytes is None:
        return f"over {size_text(dataset.known_bytes)}" if dataset.known_bytes else "unknown"
    return size_text(dataset.download_bytes) if dataset.download_bytes else "none"


def _print_datasets(found: list["Dataset"]) -> None:
    click.echo(f"Datasets, and the splits converted under {urls.redact(default_prefix())}:")
    rows = [["name", "converted", "download", "needs", ""]]
    for one in found:
        needs = "login" if one.login else "by hand" if one.by_hand else "-"
        converted = ",".join(one.converted) or "-"
        rows.append([one.name, converted, _download(one), needs, one.description])
    print_table(rows)


@main.command(epilog=example("ocl-data datasets", "ocl-data datasets coco movi_c --json"))
@click.argument("names", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def datasets(names: tuple[str, ...], as_json: bool) -> None:
    """List datasets with their download, what is converted, and the recipes that fit."""
    from ocl_data.inspect import listing

    found = listing.datasets(default_prefix(), names)
    if as_json:
        click.echo(json.dumps([one._asdict() for one in found], indent=2))
        return
    _print_datasets(found)
    sharing: dict[str, list[str]] = {}
    for one in found:
        sharing.setdefault(", ".join(one.recipes) or "none", []).append(one.name)
    click.echo("\nRecipes that fit:")
    for recipes, group in sharing.items():
        line = f"{', '.join(group)}: {recipes}"
        click.echo(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="      "))


@main.command("list", epilog=example("DATASET_PREFIX=outputs ocl-data list"))
def list_all() -> None:
    """List all datasets, recipes, encoders and chains for `derive`, each with what it is."""
    from ocl_data.config.compose import shipped
    from ocl_data.inspect import listing

    _print_datasets(listing.datasets(default_prefix()))
    titles = {"recipe": "Recipes", "encoder": "Encoders", "derive": "Chains for `ocl-data derive`"}
    for group, title in titles.items():
        click.echo(f"\n{title}:")
        print_table(shipped(group).items())
