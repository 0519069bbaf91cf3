"""`ocl-data migrate`."""

from pathlib import Path

import click

from ocl_data.cli.app import example


@click.command(epilog=example("ocl-data migrate configs", "ocl-data migrate configs --write"))
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--write", is_flag=True, help="Apply the changes instead of only showing them.")
def migrate(path: Path, write: bool) -> None:
    """Rewrite OCLF configs, a file or a folder, for ocl_data."""
    from ocl_data.config.migrate import migrations

    found = migrations(path)
    for migration in found:
        click.echo(migration.diff())
        if write:
            migration.write()
    for reason in dict.fromkeys(reason for migration in found for reason in migration.reasons):
        click.echo(f"Why: {reason}", err=True)
    done = "changed" if write else "would change; apply with --write"
    click.echo(f"{len(found)} file(s) {done}." if found else "Nothing to change.", err=True)
