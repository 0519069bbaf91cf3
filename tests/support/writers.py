"""Every kind of writer on small splits, and checks that a split is whole."""

import fnmatch
import functools
import itertools
import shutil
import tempfile
import uuid
from pathlib import Path

import numpy as np
import webdataset  # noqa: F401  It takes seconds to import, and forked writers inherit it.

import ocl_data
from ocl_data.convert.conversion import prepare
from ocl_data.convert.executors import Executor
from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.verify import verify
from ocl_data.shards.write.scan import index_in_place
from ocl_data.storage.store import Store
from tests.support.data import foreign_numbered, npy, stock_samples
from tests.support.stepping import Stepped, without_waiting

KINDS = ["convert", "write", "derive", "update", "drop", "compact"]


def samples(first, count):
    """Shards of different writers have the same sizes, so only their content tells them apart."""
    return [{"__key__": str(n), "x": np.full(3, first + n)} for n in range(count)]


class Writers:
    """Variants of each kind, the splits to start from, and what they give in series."""

    def __init__(self, root):
        self.root = root
        for variant, count in enumerate((4, 8)):
            (folder := root / f"raw{variant}/x").mkdir(parents=True)
            for sample in samples(100 + 100 * variant, count):
                (folder / f"{sample['__key__']}.npy").write_bytes(npy(sample["x"]))
        (root / "empty").mkdir()
        for name in ("written", "changed"):
            ocl_data.write_shards(samples(0, 6), root / name, samples_per_shard=2)
        self.write(("derive", 0), str(root / "changed"))
        ocl_data.update(root / "changed", samples(50, 1), remove=["5"])
        ocl_data.derive(root / "changed", "c", lambda s: {"y": s["x"] + 7}, fields=["x"])
        for name, number in itertools.product(("foreign", "indexed"), range(3)):
            foreign_numbered(root / name / f"shard-{number:06d}.tar", [2 * number, 2 * number + 1])
        self.write(("index", 0), str(root / "indexed"))
        self.serial, self.steps = functools.cache(self._serial), functools.cache(self._steps)

    def write(self, writer, url):
        kind, variant = writer
        if kind == "convert":
            raw = str(self.root / f"raw{variant % 2}")
            [conversion] = prepare("folder", {"layout": "paired"}, raw=raw, out=url, download=False)
            list(conversion.run(Executor(), 2, overwrite=variant < 2))
        elif kind == "write":
            given = samples(*[(300, 8), (400, 4), (500, 6), (0, 6)][variant])  # Or as at the start.
            ocl_data.write_shards(given, url, samples_per_shard=2, overwrite=variant != 2)
        elif kind == "derive":  # The last two are columns that want the same field name.
            name, field = [("c", "y"), ("d", "z"), ("e", "z")][variant]
            ocl_data.derive(url, name, lambda s: {field: s["x"] * (2 + variant)}, fields=["x"])
        elif kind == "update":
            keys = ["1", "2", "new"][variant : variant + 2]
            ocl_data.update(url, [{"__key__": k, "x": np.full(3, 900 + variant)} for k in keys])
        elif kind == "drop":
            ocl_data.drop_column(url, "c")
        elif kind == "compact":
            ocl_data.compact(url)
        else:
            tars = [f"{url}/shard-{number:06d}.tar" for number in np.roll(range(3), variant)]
            index_in_place(Store(), url, tars, Limits())

    def attempt(self, writer, url):
        try:
            with without_waiting():
                self.write(writer, url)
        except (ConfigError, NotFoundError) as error:
            return type(error)
        return "done"

    def copy(self, start, remote=False):
        if not remote:
            return str(shutil.copytree(self.root / start, self.root / uuid.uuid4().hex))
        url = f"s3://bucket/{uuid.uuid4().hex}"
        for path in filter(Path.is_file, (self.root / start).rglob("*")):
            Store().write(f"{url}/{path.relative_to(self.root / start)}", path.read_bytes())
        return url

    def _serial(self, start, order):
        url = self.copy(start)
        return [self.attempt(writer, url) for writer in order], content(url)

    def _steps(self, start, writer):
        alone = Stepped(functools.partial(self.write, writer), self.copy(start))
        return alone.run().steps


def content(url):
    """The fingerprint and every value, after a check of every byte. None if there is no split."""
    try:
        split = ocl_data.open_shards(url)
    except NotFoundError as error:
        if any(text in str(error) for text in ("is not finished", "holds no shards")):
            return None
        raise
    except ConfigError:  # Tars without an index, on S3.
        return "not indexed"
    if "ocl-manifest.json" not in Store().sizes(url):
        return "not indexed"
    assert not [verdict for verdict in verify(url, Store()) if verdict.problems]
    values = {}
    for field in split.fields:
        opened = ocl_data.open_shards(url, fields=[field])
        for row in range(len(opened)):
            try:
                values[field, row] = np.asarray(opened[row].get(field)).tolist()
            except DataError as error:
                assert "stale" in str(error)
    return split.fingerprint, values


def assert_plain_tars_hold_the_split(url):
    with tempfile.TemporaryDirectory() as scratch:
        for name in fnmatch.filter(Store().sizes(url), "shard-*.tar"):
            Path(scratch, name).write_bytes(Store().read(f"{url}/{name}"))
        stock = [sample["x.npy"].tolist() for sample in stock_samples(scratch)]
    assert stock == [sample["x"].tolist() for sample in ocl_data.open_shards(url, fields=["x"])]
