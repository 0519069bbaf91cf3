"""Tars that another program added to a folder after it was indexed. Readers take them in."""

from ocl_data.errors import ConfigError
from ocl_data.shards.read.catalog import Table
from ocl_data.shards.read.locations import Finder
from ocl_data.storage import Store, urls


def late_tars(store: Store, table: Table) -> list[str]:
    """The URLs of the tars in the split's folder that its manifest does not name."""
    if "indexed" not in table.manifest.source:
        return []
    return [shard for shard in Finder(store).find(table.folder) if isinstance(shard, str)]


def not_indexed(tar: str, consequence: str) -> ConfigError:
    return ConfigError(
        f"{urls.redact(tar)} is not in its folder's index, so {consequence}. Nothing was changed. "
        f"Run `ocl-data index {urls.redact(urls.parent(tar))}` first, or move the tar away."
    )
