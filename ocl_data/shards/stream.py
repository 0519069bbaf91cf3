"""Reads shards that have no index, from front to back."""

import os
from collections.abc import Collection, Iterator
from typing import BinaryIO

import numpy as np
import xxhash

from ocl_data.shards import tars
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.limits import Limits
from ocl_data.shards.selection import select, stored_twice
from ocl_data.storage import File, Store, urls
from ocl_data.storage.cache import Cache
from ocl_data.types import Sample

Members = dict[str, list[bytes]]  # One file per name, or one per frame.


class StreamReader:
    def __init__(self, fields: Collection[str] | None, store: Store, limits: Limits) -> None:
        self._fields = None if fields is None else tuple(fields)
        self._store, self._limits = store, limits

    def _open(self, url: str) -> BinaryIO:
        if self._store.caches_shards and not urls.is_local(url):
            size, stamp = self._store.stat(url)
            if size and stamp:  # Without a stamp, we could not tell if a cached copy is stale.
                name = xxhash.xxh3_128_hexdigest(f"{urls.redact(url)} {size} {stamp}".encode())
                descriptor = Cache(self._store).open(File(url, size, name), verify=False)
                if descriptor is not None:
                    return os.fdopen(descriptor, "rb")
        return self._store.open(url)

    def undecoded(self, url: str) -> Iterator[tuple[str, Members]]:
        """Each sample's key and chosen members."""
        with self._open(url) as stream:
            for key, entries in tars.Walk(url, stream, self._limits):
                groups = tars.group_frames(entries)
                chosen = select(tuple(groups), self._fields).codecs
                yield key, {n: [e.data for e in groups[n]] for n in groups if n in chosen}

    def decode(self, url: str, key: str, members: Members) -> Sample:
        sample: Sample = {"__key__": key}
        where = f"{urls.redact(url)}, sample {key!r}"
        for name, files in members.items():
            codec = codec_of(name)
            if codec.field in sample:
                raise stored_twice(where, codec.field)
            try:
                values = [codec.decode(data, self._limits) for data in files]
                sample[codec.field] = np.stack(values) if codec.file_per_frame else values[0]
            except Exception as error:
                raise codec.undecodable(where, error) from error
        return select(tuple(members), self._fields).finish(sample)
