"""Wherever a list of names is expected, a bare string is one name and not its letters."""

import numpy as np

from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.convert import files
from ocl_data.convert.source import Job
from ocl_data.datasets import Mix, WebdatasetDataModule
from tests.support.data import make_tar, write_numbered


def test_the_fields_of_a_part_of_a_mix(tmp_path):
    mix = Mix({"a": {"shards": write_numbered(tmp_path, 4), "fields": "label"}}, 4)
    [batch] = WebdatasetDataModule(mix, batch_size=4, num_workers=0).train_dataloader()
    assert set(batch) == {"__key__", "batch_size", "label"}


def test_keys_lists_and_captions():
    masked = [P.MaskInstances("x", "12")({"__key__": k, "x": np.ones(1)}) for k in ("12", "1")]
    assert [bool(np.isnan(sample["x"][0])) for sample in masked] == [False, True]
    assert P.IsElementOfList("train")("train") and not P.IsElementOfList("train")("rain")
    assert P.RandomSample()("a cat") == "a cat"


def test_the_files_to_keep_of_an_archive(tmp_path):
    make_tar(tmp_path / "a.tgz", {"a.png": b"", "b.txt": b""}, "w:gz")
    assert files.Files(files.unpack(tmp_path / "a.tgz", "*.png")).list() == ["a.png"]


class Labels(T.Transform):
    fields = "label"

    def __call__(self, samples):
        return samples


def test_the_fields_of_a_users_step_and_of_a_pipe(tmp_path):
    split = write_numbered(tmp_path / "split", 4)
    made = WebdatasetDataModule(split, batch_size=4, train_transforms=[Labels()], num_workers=0)
    assert set(next(iter(made.train_dataloader()))) == {"__key__", "batch_size", "label"}
    make_tar(tmp_path / "a.tgz", {"1.label.cls": b"1", "1.area.cls": b"2"}, "w:gz")
    assert list(T.Pipe.from_shards(tmp_path / "a.tgz", "label")) == [{"__key__": "1", "label": 1}]


def test_the_fields_of_a_sources_job():
    job = Job.of("train", list, frame_fields="video", metadata_fields="label")
    assert (job.frame_fields, job.metadata_fields) == (("video",), ("label",))
