"""Masks that are painted from the index's runs equal those from the stored planes."""

import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ocl_data
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.convert.formats.coco_format import with_runs
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import DataError
from ocl_data.shards.codecs.runs import Runs, StoredRuns
from ocl_data.shards.index import Index
from ocl_data.shards.limits import Limits
from tests.support.data import assert_same, convert, picture

MEMBER = "instance_mask.npy.gz"


def scene(key, seed=0):
    rng = np.random.default_rng([key, seed])
    count, (height, width) = rng.choice([0, 1, 4, 53, 110]), rng.integers(1, 40, 2).tolist()
    planes = rng.random((count, height, width, 1)) < rng.random((count, 1, 1, 1)) ** 6 * 1.2
    return {
        "__key__": str(key),
        "image.jpg": picture(height, width),
        MEMBER: planes.astype(np.uint8),
        "instance_category": rng.integers(1, 12, count, np.uint8),
        "instance_iscrowd": rng.random(count) < 0.2,
    }


def write_twins(root, seed=0):
    scenes = [scene(key, seed) for key in range(8)] + [{"__key__": "8", "image.jpg": picture()}]
    marked = [with_runs(dict, MEMBER, one) for one in scenes]
    plain = ocl_data.write_shards(scenes, root / "planes", samples_per_shard=4)
    assert ocl_data.write_shards(marked, root / "runs", samples_per_shard=4) == plain
    return root / "runs", root / "planes"


def painting(step=P.PrepareCocoMasks, **options):
    return T.Map(step(P.MaskGrid(16), **options), [], False)


def batches(split, *steps, **options):
    options = {"num_workers": 0, "batch_size": 1, "eval_transforms": list(steps)} | options
    return list(WebdatasetDataModule(val_shards=str(split), **options).val_dataloader())


def base_of(split):
    return json.loads((split / "ocl-manifest.json").read_text())["base"]


def index_of(split):
    return split / base_of(split)["index"]["path"]


def damage_planes(split, name=MEMBER):
    """A loader that still works has not read them."""
    member = next(m for m in Index.open(str(index_of(split))).row(0).members if m.name == name)
    with (split / base_of(split)["shards"][0]["path"]).open("r+b") as tar:
        tar.seek(member.offset)
        tar.write(bytes(member.size))


@settings(max_examples=15)
@given(
    st.builds(P.MaskGrid, st.integers(1, 50), st.sampled_from(["exact", "pillow"])) | st.none(),
    st.booleans(),
    st.sampled_from(["first", "last", "highest_class"]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_runs_stand_for_the_planes(tmp_path_factory, grid, crowds, overlap, renumber, seed):
    runs, planes = write_twins(tmp_path_factory.mktemp("twins"), seed)
    step = T.Map(P.PrepareCocoMasks(grid, crowds, overlap, "rank", renumber, 110), [], False)
    wanted = batches(planes, step)
    for split in (runs, planes):
        damage_planes(split)
    assert_same(batches(runs, step), wanted)
    with pytest.raises(DataError, match="checksum"):
        batches(planes, step)


def mirrored(sample):
    if "instance_mask" not in sample:
        return sample
    return sample | {"instance_mask": sample["instance_mask"][:, :, ::-1]}


class Mirroring(P.PrepareCocoMasks):
    def __call__(self, sample):
        return super().__call__(mirrored(sample))


@pytest.mark.parametrize(
    "steps",
    [
        [T.Map(mirrored, [], False), painting()],
        [T.Stream(lambda samples: map(mirrored, samples)), painting()],
        [painting(Mirroring)],
    ],
    ids=["earlier step", "earlier stream", "subclass"],
)
def test_other_code_gets_the_planes(tmp_path, steps):
    runs, planes = write_twins(tmp_path)
    assert_same(found := batches(runs, *steps), batches(planes, *steps))
    pairs = zip(found, batches(runs, painting()), strict=True)
    assert not all(a["instance_mask"].equal(b["instance_mask"]) for a, b in pairs)


def test_a_planned_filter_sees_the_planes_and_keeps_the_runs(tmp_path):
    runs, planes = write_twins(tmp_path)
    present = T.FilterPresent(["instance_category"])
    visible = T.Filter(lambda mask: mask.any(), ["instance_mask"])
    steps = present, visible, painting()
    assert_same(batches(runs, *steps), batches(planes, *steps))
    damage_planes(runs)
    assert_same(batches(runs, present, painting()), batches(planes, present, painting()))


def test_runs_follow_their_member_through_changes(tmp_path):
    twins = write_twins(tmp_path)
    new = scene(2) | {MEMBER: 1 - scene(2)[MEMBER]}
    assert new[MEMBER].size
    for split in twins:
        ocl_data.update(split, [{"__key__": "2", MEMBER: new[MEMBER]}], remove=["1"], merge=True)
    assert_same(*(batches(split, painting()) for split in twins))
    for split in twins:
        ocl_data.compact(split)
    damage_planes(twins[0])
    assert_same(*(batches(split, painting()) for split in twins))


def test_a_pickled_reader_keeps_to_the_runs(tmp_path):
    runs, _ = write_twins(tmp_path)
    damage_planes(runs)
    data = WebdatasetDataModule(val_shards=str(runs), eval_transforms=[painting()])
    reader = pickle.loads(pickle.dumps(data._open("val").inputs[0].source._reader))
    assert isinstance(reader.fetch(np.array([0])).sample(0)["instance_mask"], Runs)


def test_only_an_index_with_runs_has_their_arrays(tmp_path):
    runs, planes = (set(zipfile.ZipFile(index_of(s)).namelist()) for s in write_twins(tmp_path))
    assert runs - planes == {"runs.npy", "runs_starts.npy"}


@pytest.mark.parametrize("header", [(1, 3, 4, 4), (2, 2, 4, 4), (2, 3, 4, 5), (2, 3, 4, 1 << 31)])
def test_runs_that_do_not_fit_their_header_are_refused(header):
    planes = np.zeros((2, 3, 4, 1), np.uint8)
    planes[0, 0, 1], planes[1, 2, 2:] = 1, 255
    data, codec = Runs.of(planes).to_bytes(), StoredRuns(MEMBER, "instance_mask", True)
    found = codec.decode(data, Limits())
    assert (found.places.tolist(), found.objects.tolist()) == ([1, 2, 12, 14], [0, 0, 1, 1])
    with pytest.raises(DataError, match="do not fit"):
        codec.decode(struct.pack("<4I", *header) + data[16:], Limits())


def test_coco_has_runs_where_papers_score_it(coco):
    has_runs = {s.name: Index.open(str(index_of(s))).has_runs for s in coco.iterdir() if s.is_dir()}
    assert has_runs == {"train": False, "val": True, "val_nocrowd": True}


@pytest.mark.slow
def test_panoptic_masks_come_from_runs(shared, tmp_path):
    convert("coco_panoptic", raw=shared / "coco-panoptic", out=tmp_path, partial=True, splits="val")
    split, step = tmp_path / "coco2017_panoptic/val", painting(P.PreparePanopticMasks, planes=40)
    wanted = batches(split, T.Map(dict, [], False), step)
    damage_planes(split, "panoptic_mask.npy.gz")
    assert_same(batches(split, step), wanted)
