import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from ocl_data import open_shards, write_shards
from ocl_data import transforms as T
from ocl_data.config import instantiate
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError, MissingFieldError
from tests.support.data import (
    assert_same,
    foreign_numbered,
    jitter,
    keys,
    numbered,
    write_numbered,
    write_videos,
)
from tests.support.ranks import launch, noted


def module(data, steps=None, batch_size=4, workers=0, **options):
    return WebdatasetDataModule(
        data, data, None, batch_size, None, steps, steps, workers, use_autopadding=True, **options
    )


def ranks(world, split, *args, **options):
    made = (module(*args, rank=rank, world_size=world, **options) for rank in range(world))
    return [list(getattr(one, f"{split}_dataloader")()) for one in made]


def assert_resumes(make, workers_may_change=True):
    loader = make(0 if workers_may_change else 2).train_dataloader()
    saved = [(batch, loader.state_dict()) for batch in itertools.islice(loader, 12)]
    for taken in (1, len(saved) - 1):
        resumed = make(2).train_dataloader()
        resumed.load_state_dict(saved[taken - 1][1])
        assert_same(
            list(itertools.islice(resumed, len(saved) - taken)),
            [batch for batch, _ in saved[taken:]],
        )


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("data"), 30)


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("ragged"), np.random.default_rng(0)
    sizes = zip(rng.integers(1, 13, 103), rng.choice([4, 30], 103), strict=True)
    write_shards(
        ({"x": np.ones(n, np.float32), "image": np.ones((10, w))} for n, w in sizes), folder
    )
    return str(folder)


@pytest.mark.parametrize("where", ["head", "behind a generator", "no index"])
def test_take_skip_and_repeat_count_over_the_whole_split(data, tmp_path, where):
    steps = [T.Skip(3), T.Take(8), T.Repeat(3), T.Map(jitter, ["x"], False)]
    steps = [T.Stream(iter), *steps] if where == "behind a generator" else steps
    data = foreign_numbered(tmp_path / "a.tgz", range(30), "w:gz") if where == "no index" else data
    assert module(data, steps).val_dataloader().planned == (where == "head")
    for split in ("val", "train"):
        batches = sum(ranks(2, split, data, steps, 2, 2, train_size=24), [])  # noqa: RUF017
        assert Counter(keys(batches)) == {str(key): 3 for key in range(3, 11)}
        assert len({noise for batch in batches for noise in batch["noise"].tolist()}) == 24


def test_repeating_for_ever_stays_planned(data):
    loader = module(data, [T.Repeat()], 5).train_dataloader()
    assert loader.planned and not hasattr(loader, "__len__")
    seen = keys(itertools.islice(loader, 12))
    assert len(set(seen[:30])) == len(set(seen[30:])) == 30 and seen[:30] != seen[30:]
    assert len(module(data, [T.Repeat(), T.Take(100)], 5).train_dataloader()) == 20
    assert_resumes(lambda workers: module(data, [T.Repeat()], 5, workers))


def test_streamed_counting_keeps_the_stored_order_and_augments_repeats_anew(data):
    steps = [T.Shuffle(), T.Map(jitter, [], False), T.Take(4), T.Repeat(), T.Take(12)]
    batches = list(module(data, steps).train_dataloader())
    assert Counter(keys(batches)) == dict.fromkeys("0123", 3)
    assert len(torch.cat([batch["noise"] for batch in batches]).unique()) == 12
    with pytest.raises(ConfigError, match="for ever"):
        module(data, steps[:-1]).val_dataloader()


def test_a_streamed_mix_of_whole_parts_has_every_sample_once(data, tmp_path):
    write_shards(numbered(45, 100), tmp_path)
    parts = {
        "a": {"shards": data, "weight": 2, "transforms": [T.Stream(iter)]},
        "b": {"shards": tmp_path, "weight": 3},
    }
    seen = keys(itertools.chain(*ranks(2, "val", Mix(parts, 75), None, 8, 2)))
    assert len(set(seen)) == len(seen) == 75


def below_20(samples):
    return (sample for sample in samples if int(sample["__key__"]) < 20)


def streamed_mix(data, other, size, *steps):
    parts = {
        "a": {"shards": data, "weight": 2, "transforms": [T.Stream(iter), *steps]},
        "b": {"shards": other, "weight": 3},
    }
    return Mix(parts, size)


@pytest.mark.parametrize("size", [20, 50])
def test_a_streamed_mix_is_evaluated_alike_by_any_readers(data, tmp_path, size):
    write_shards(numbered(45, 100), tmp_path)
    mix = streamed_mix(data, tmp_path, size, T.Stream(below_20))
    alone = keys(module(mix).val_dataloader())
    assert len(set(alone)) == len(alone) == size
    assert sorted(keys(itertools.chain(*ranks(2, "val", mix, None, 4, 2)))) == sorted(alone)


@pytest.mark.parametrize("workers", [0, 3])
def test_an_unshuffled_streamed_mix_goes_on_through_its_parts(data, tmp_path, workers):
    write_shards(numbered(45, 100), tmp_path)
    made = module(streamed_mix(data, tmp_path, 15), None, 5, workers, shuffle_train=False)
    loader = made.train_dataloader()
    assert len({key for _ in range(5) for key in keys(loader)}) == 75


def test_train_size_bounds_streamed_buckets_or_warns_that_it_cannot(ragged):
    steps = [T.Stream(iter), T.Repeat(), T.Bucket("x", batch_size=10, buffer_size=30)]
    loader = module(ragged, steps, train_size=200).train_dataloader()
    assert len(loader) == len(list(loader)) == 20
    for steps in ([T.Stream(iter), T.Bucket("x", budget=50)], [T.Repeat()]):
        with pytest.warns(UserWarning, match="train_size has no effect"):
            module(ragged, steps, train_size=200).train_dataloader()


def test_mixes_that_cannot_work_are_explained(data):
    part = {"shards": data}
    for parts, size, message in (
        ([part], 10, "not a list"),
        ({"a": part}, 1e3, "whole number"),
        ({"a": part | {"weight": float("inf")}}, 10, "finite"),
        ({"a": {"shards": Mix({"b": part}, 5)}}, 10, "itself a mix"),
        ({"a": part, "b": part | {"weight": 0.001}}, 10, "'b' of the mix gets none"),
    ):
        with pytest.raises(ConfigError, match=message):
            module(Mix(parts, size)).val_dataloader()
    with pytest.raises(MissingFieldError, match="Did you mean 'label'"):
        module(Mix({"a": part}, 10), [T.Take(5)], fields=["lable"]).val_dataloader()


def test_a_subset_of_shards_reads_only_the_declared_fields(tmp_path):
    write_videos(tmp_path)
    subset = open_shards(tmp_path)[1:3]
    made = module(subset, [T.SampleSlices(2, ["video"])])
    [batch] = loader = made.val_dataloader()
    assert loader.planned and set(batch) == {"__key__", "video", "batch_size"}
    assert {key.split("_")[0] for key in batch["__key__"]} == {s["__key__"] for s in subset}
    assert made.fingerprint("val") == subset.fingerprint


def test_a_step_does_not_change_a_list_of_samples():
    def in_place(sample):
        sample["x"] += 1
        return sample

    samples = [{"x": np.zeros(1)}]
    [batch] = module(samples, [T.Map(in_place, [], False)]).val_dataloader()
    assert (batch["x"].item(), samples[0]["x"].item()) == (1, 0)


@pytest.mark.parametrize(
    ("bucket", "batch", "cause"),
    [(T.Bucket("x"), 8, "other buckets"), (T.Bucket("x", n_buckets=2), 4, "arrange other samples")],
)
def test_a_resume_with_other_buckets_is_refused(ragged, bucket, batch, cause):
    loader = module(ragged, [T.Bucket("x")], 4).train_dataloader()
    next(iter(loader))
    with pytest.raises(ConfigError, match=cause):
        module(ragged, [bucket], batch).train_dataloader().load_state_dict(loader.state_dict())


def test_a_map_style_dataset_stands_in_for_shards(data):
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, number):
            return {"x": torch.tensor([number**2]), "noise": torch.rand(1)}

    steps = [T.Filter(lambda x: x % 2 == 0, ["x"])]
    assert keys(module(Squares(), steps).val_dataloader()) == list(map(str, range(0, 20, 2)))
    assert_resumes(lambda workers: module(Squares(), steps, 2, workers))
    subset = open_shards(data).where(lambda label: label == 1, "label")
    assert keys(module(subset).val_dataloader()) == list(map(str, range(1, 30, 3)))


def test_functions_can_ask_for_rng_epoch_and_training(data):
    def stream(samples, rng, epoch, training):
        state = rng.random()
        return (sample | {"state": state, "seen": f"{epoch} {training}"} for sample in samples)

    def each(sample, training, rng, epoch):
        return sample | {"own": rng.random(), "again": f"{epoch} {training}"}

    made = module(data, [T.Stream(stream), T.Map(each, [], False)], 10)
    first, second, val = (
        list(x()) for x in (made.train_dataloader, made.train_dataloader, made.val_dataloader)
    )
    for batches, seen in ((first, "0 True"), (second, "1 True"), (val, "0 False")):
        assert {text for batch in batches for text in batch["seen"] + batch["again"]} == {seen}
        assert len(torch.cat([b["state"] for b in batches]).unique()) == 1
        assert len(torch.cat([b["own"] for b in batches]).unique()) == 30
    assert first[0]["state"][0] != second[0]["state"][0]


MIX = """
_target_: ocl_data.datasets.WebdatasetDataModule
batch_size: 5
use_autopadding: true
train_shards:
  _target_: ocl_data.datasets.Mix
  size: 50
  parts:
    frames:
      shards: VIDEOS
      weight: 0.7
      fields: [label]
      transforms:
        a: {_target_: ocl_data.transforms.SampleSlices, n_slices_per_input: -1, fields: [video]}
        b:  # The numbers have no video, and no black one is made up for them.
          _target_: ocl_data.transforms.Map
          transform: {_target_: ocl_data.preprocessing.DropEntries, keys: [video]}
          fields: []
          batch_transform: false
    numbers: {shards: NUMBERS, weight: 0.3}
"""


@pytest.mark.parametrize("planned", [True, False])
def test_a_mix_has_exact_proportions(tmp_path, planned):
    write_videos(tmp_path / "videos")
    numbers = (
        write_numbered(tmp_path / "n", 9)
        if planned
        else foreign_numbered(tmp_path / "n.tgz", range(9), "w:gz")
    )
    config = OmegaConf.create(
        MIX.replace("VIDEOS", str(tmp_path / "videos")).replace("NUMBERS", numbers)
    )

    def make(workers):
        return instantiate(OmegaConf.merge(config, {"num_workers": workers}))

    loader = make(2).train_dataloader()
    epochs = [keys(loader), keys(loader)]
    assert loader.planned == planned and set(epochs[0]) != set(epochs[1])
    for seen in epochs:
        frames, rest = [k for k in seen if "_" in k], Counter(k for k in seen if "_" not in k)
        assert (len(frames), rest.total()) == (35, 15)
        assert not planned or (len(set(frames)) == 35 and set(rest.values()) == {1, 2})
    assert_resumes(make, planned)


@pytest.mark.parametrize("weight", [0, -1, None])
def test_a_weight_must_be_positive(weight):
    with pytest.raises(ConfigError, match=r"parts\.a\.weight"):
        Mix({"a": {"shards": "x", "weight": weight}}, 10)


def test_balance_draws_classes_evenly_or_by_weight(tmp_path):
    write_shards(
        (sample | {"rare": sample["__key__"] in "012"} for sample in numbered(30)), tmp_path
    )

    def drawn(field, **options):
        loader = module(tmp_path, [T.Balance(field, **options)], 5).train_dataloader()
        assert loader.planned
        return Counter(value for batch in loader for value in batch[field].tolist())

    assert drawn("rare") == {True: 15, False: 15}
    assert drawn("label", weights={0: 3, "2": 1}, size=20) == {0: 15, 2: 5}
    assert_resumes(lambda workers: module(tmp_path, [T.Balance("rare")], 4, workers))
    with pytest.raises(ConfigError, match="weight for 7"):
        drawn("label", weights={7: 1})


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize("options", [{"budget": 30}, {"n_buckets": 6}], ids=str)
def test_buckets_save_padding_and_lose_nothing(ragged, planned, options):
    steps = [
        *([] if planned else [T.Stream(iter)]),
        T.Bucket("x", **options),
        T.Map(jitter, [], False),
    ]
    loader = module(ragged, steps).train_dataloader()
    epochs = [list(loader), list(loader)]
    assert loader.planned == planned and keys(epochs[0]) != keys(epochs[1])
    for batches in epochs:
        assert not planned or len(batches) == len(loader)
        assert len(set(keys(batches))) == len(keys(batches)) >= 100
        assert all(
            b["x"].numel() <= 30 if "budget" in options else len(b["x"]) <= 4 for b in batches
        )
        assert sum(b["x"].sum() for b in batches) > 0.85 * sum(b["x"].numel() for b in batches)
    evaluated = ranks(3, "val", ragged, steps)
    assert sorted(map(int, keys(itertools.chain(*evaluated)))) == list(range(103))
    if planned:
        assert (
            len(set(map(len, evaluated)))
            == len(set(map(len, ranks(3, "train", ragged, steps))))
            == 1
        )
    assert_resumes(lambda workers: module(ragged, steps, 4, workers), planned)


def test_buckets_by_aspect_and_a_sample_over_the_budget(ragged):
    batches = list(module(ragged, [T.Bucket("image", by="aspect")]).train_dataloader())
    assert sum(not batch["image"].all() for batch in batches) <= 1
    with pytest.raises(ConfigError, match=r"Sample '\d+' has 12 entries.*budget of 11"):
        module(ragged, [T.Bucket("x", budget=11)]).train_dataloader()


def test_element_spec_and_a_declared_spec(ragged):
    device = [T.SimpleTransform({"x": torch.Tensor.half}, True)]
    made = module(ragged, fields=["image"], device_transforms=device)
    wanted = {"__key__": ("str", (4,)), "batch_size": ("int", ()), "x": ("float16", (4, None))}
    assert made.element_spec("train") == wanted | {"image": ("float64", (4, 10, None))}
    assert made.element_spec("val")["image"].shape == (None, 10, None)
    finished = map(made.apply_device_transforms, made.train_dataloader())
    assert keys(finished) == keys(module(ragged).train_dataloader())
    made = module(
        ragged, fields=["image"], device_transforms=device, train_spec=made.element_spec()
    )
    list(map(made.apply_device_transforms, made.train_dataloader()))
    with pytest.raises(
        ConfigError, match=r"'image' of val batches is float64\[4, 10, \d+\].*float64\[\?, 9, \?\]"
    ):
        list(
            module(
                ragged, eval_spec={"image": {"dtype": "float64", "shape": [None, 9, None]}}
            ).val_dataloader()
        )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_mix_buckets_and_mixup_train_in_step_and_resume_on_two_ranks(data, tmp_path):
    rng = np.random.default_rng(0)
    write_shards(
        ({"x": rng.random(n, np.float32)} for n in rng.integers(3, 13, 50)), tmp_path / "ragged"
    )
    parts = {"a": {"shards": data, "weight": 3}, "b": {"shards": write_numbered(tmp_path / "b", 7)}}
    kinds = {
        "planned": {"mix": {"parts": parts, "size": 40}},
        "bucket": {"train_shards": tmp_path / "ragged", "use_autopadding": True},
        "mixup": {"train_shards": data},
    }
    runs = [
        {"folder": tmp_path / k, "chain": k, "data": d | {"batch_size": 2}}
        for k, d in kinds.items()
    ]
    again = [
        run | {"folder": f"{run['folder']}-resumed", "ckpt": run["folder"] / "step=3.ckpt"}
        for run in runs
    ]
    launch(2, runs + again)
    for kind in kinds:
        first, second = noted(tmp_path / kind, "step")
        assert len(first) == len(second) > 10
        assert noted(tmp_path / f"{kind}-resumed", "step") == [first[3:], second[3:]]
        assert noted(tmp_path / f"{kind}-resumed", "weight") == noted(tmp_path / kind, "weight")
