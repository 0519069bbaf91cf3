"""The task that writes one shard, and the receipt by which a later run knows that it is done."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from ocl_data.errors import DataError, NotFoundError
from ocl_data.shards.index import Row, checksum, text_bytes
from ocl_data.shards.manifest import Shard
from ocl_data.shards.write import writer
from ocl_data.shards.write.encoding import Encoded
from ocl_data.shards.write.turn import TurnClaim
from ocl_data.storage import Store, urls


class Receipt(msgspec.Struct):
    """Written after a shard, to record that it is finished. Holds its rows of the index."""

    shard: Shard
    rows: list[Row]


def read_receipt(store: Store, url: str) -> Receipt:
    data = store.read(url)
    if checksum(data[8:]).to_bytes(8, "little") != data[:8]:
        raise DataError(f"{urls.redact(url)} is damaged. Delete it and run again.")
    content = msgspec.msgpack.decode(data[8:], ext_hook=_unpacked)
    return msgspec.convert(content, Receipt)


def _packed(text: str) -> Any:
    """msgpack's texts are UTF-8, and the name of a file or of a tar's member need not be."""
    return text if text.isascii() else msgspec.msgpack.Ext(0, text_bytes(text))


def _unpacked(code: int, data: memoryview) -> str:
    return str(data, "utf-8", "surrogateescape")


def _encode(shard: Shard, rows: Iterable[Row]) -> bytes:
    packed = []
    for row in rows:
        members = [replace(member, name=_packed(member.name)) for member in row.members]
        packed.append(
            replace(row, key=_packed(row.key), origin=_packed(row.origin), members=members)
        )
    return msgspec.msgpack.encode(Receipt(replace(shard, path=_packed(shard.path)), packed))


def finished_shard(
    store: Store, folder: str, receipt: str, files: Mapping[str, int]
) -> Shard | None:
    """The receipt's shard, if `files` (sizes by path) has the receipt and the whole shard."""
    if receipt not in files:
        return None
    try:
        shard = read_receipt(store, urls.join(folder, receipt)).shard
    except NotFoundError:
        return None
    return shard if files.get(shard.path) == shard.size else None


@dataclass(frozen=True)
class ShardTask:
    """Writes one shard, then its receipt. Running it twice does no harm.

    With a `claim`, the receipt is written only while that is held, so that it cannot replace the
    receipt of a later run.
    """

    publisher: writer.Publisher
    folder: str
    path: str
    receipt: str
    metadata_fields: tuple[str, ...] | None
    samples: Callable[[], Iterable[Encoded]]
    claim: TurnClaim | None = None

    def __call__(self) -> Shard:
        place = self.publisher, self.folder, self.path
        shard, rows = writer.write_shard(*place, self.samples(), self.metadata_fields)
        data = _encode(shard, rows)
        url = urls.join(self.folder, self.receipt)
        with (self.claim or self.publisher).publishing(url) as path:
            path.write_bytes(checksum(data).to_bytes(8, "little") + data)
        return shard
