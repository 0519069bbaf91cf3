import functools
import json
import math
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import ocl_data
from ocl_data import evaluate, from_config
from ocl_data.errors import ConfigError, EvaluationError, NotFoundError
from ocl_data.evaluation import Results
from ocl_data.evaluation.entries import entries_of
from ocl_data.metrics import PROTOCOLS, ObjectDiscovery, Protocol
from ocl_data.plan.seeds import derive_seed
from tests.evaluation.scenes import QUICK, at_random, by_colour
from tests.support.data import cli
from tests.test_docs import run_program


def same(first, second):
    """To the last bit, and with NaN equal to itself."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def test_it_gives_what_the_metric_gives_in_a_loop(scenes, results):
    for name, dataset in (("spot_coco", "coco"), ("videosaur_movi", "movi_c")):
        metric = ObjectDiscovery(name, per_sample=True)
        for batch in from_config(f"dataset={dataset}", f"recipe={name}", *QUICK).val_dataloader():
            metric.update(by_colour(batch), batch)
        assert results.scores[name] == {n: v.item() for n, v in metric.compute().items()}
        assert same(results.per_sample[name], metric.per_sample)
        assert 0.5 < results.scores[name]["mbo"] < 1
    assert results.samples == {"spot_coco": 11, "videosaur_movi": 3}


def test_scores_depend_on_no_setting_of_the_loader(scenes, results, tmp_path, monkeypatch):
    shutil.copytree(scenes, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    rng, datasets = np.random.default_rng(0), {"spot_coco": "coco", "videosaur_movi": "movi_c"}
    for stored in (False, True):
        for name, dataset in datasets.items():
            if stored:
                only_val = "dataset.train_shards=null", "dataset.test_shards=null"
                ocl_data.precompute(f"dataset={dataset}", f"recipe={name}", *QUICK, *only_val)
                assert list(tmp_path.glob(f"{dataset}*/val/columns/precomputed-*"))
            settings = [
                f"dataset.eval_batch_size={rng.integers(1, 6)}",
                f"dataset.num_workers={rng.integers(0, 4)}",
                f"dataset.normalize_on_device={stored != (name == 'spot_coco')}",
            ]
            found = evaluate(by_colour, name, [*QUICK, *settings])
            assert found.scores[name] == results.scores[name], settings
            assert same(found.per_sample[name], results.per_sample[name]), settings


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 4])
def test_each_sample_counts_once_on_any_ranks(scenes, results, tmp_path, monkeypatch, world):
    """Four ranks are more than there are videos. One rank alone fails, and none waits for it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(
        scenes / "coco2017/val", "tars", ignore=shutil.ignore_patterns("*.json", "*.npz")
    )
    run_program("-m", "tests.evaluation.on_ranks", str(tmp_path), str(world))
    for rank in range(world):
        message, scores, per_sample = json.loads((tmp_path / f"{rank}.json").read_text())
        assert "spot_voc failed" in message and "only here" in message
        assert scores == results.scores | {"streamed": results.scores["spot_coco"]}
        assert same(per_sample, results.per_sample | {"streamed": results.per_sample["spot_coco"]})
    assert (tmp_path / "spot_coco.png").read_bytes() == (tmp_path / "streamed.png").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_protocol_agrees_with_its_paper(shared, tmp_path_factory, monkeypatch, name):
    [case] = (
        path for part in ("peer-golden", "more-scores") for path in shared.glob(f"{part}/{name}")
    )
    expected, saved = json.loads((case / "expected.json").read_text()), np.load(case / "slots.npz")
    monkeypatch.chdir(shared)
    prefix = tmp_path_factory.getbasetemp() / f"golden-{derive_seed(*expected['convert'])}"
    monkeypatch.setenv("DATASET_PREFIX", str(prefix))
    if not prefix.exists():
        cli("convert", *expected["convert"], "--no-download", "--workers", "0")
    overrides = [f"dataset={expected['dataset']}", "dataset.eval_batch_size=1", QUICK[0]]
    if "split" in expected:
        [folder] = prefix.glob(f"*/{expected['split']}")
        overrides.append(f"dataset.val_shards={folder}")
    names, seen = {item.replace("@", "_"): item for item in expected["keys"]}, set()

    def model(batch):
        seen.add(key := batch["__key__"][0])
        if key not in names:
            return at_random(batch)
        return torch.from_numpy(saved[names[key]]).float()[None]

    found = evaluate(model, name, overrides)
    for key, item in names.items():
        wanted = {n: math.nan if v is None else v for n, v in expected["per_sample"][item].items()}
        assert found.per_sample[name][key] == pytest.approx(wanted, abs=1e-4, nan_ok=True), key
    if seen == names.keys():
        assert found.scores[name] == pytest.approx(expected["scores"], abs=1e-4)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.live, self.frozen = torch.nn.BatchNorm2d(3), torch.nn.Dropout().eval()

    def masks(self, batch):
        assert not (self.training or self.live.training or torch.is_grad_enabled())
        assert batch["image"].min() >= 0  # The device step has run.
        batch.pop("instance_mask")
        return self.live(batch["image"]).softmax(1)


def test_a_module_is_left_as_it_was(scenes):
    step = "_target_:ocl_data.transforms.SimpleTransform,batch_transform:true"
    absolute = "transforms:{image:{_target_:torch.abs,_partial_:true}}"
    model, more = Model(), f"+dataset.device_transforms.a={{{step},{absolute}}}"
    assert evaluate(model.masks, ["spot_voc"], [*QUICK, more], "cpu").samples == {"spot_voc": 3}
    with pytest.raises(AssertionError):
        evaluate(model.masks, ["spot_voc"], QUICK)
    assert model.training and model.live.training and not model.frozen.training
    assert not model.live.num_batches_tracked


def test_the_model_keeps_its_threads(scenes, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)

    def model(batch):
        assert torch.get_num_threads() == 2
        return at_random(batch)

    evaluate(model, "spot_voc", [*QUICK, "dataset.eval_batch_size=1"])
    assert torch.get_num_threads() == 2


def test_all_missing_datasets_are_named_before_anything_runs(scenes):
    protocols = ["spot_coco", "ocb_coco", "ctrlo_coco_panoptic", "videosaur_ytvis"]
    with pytest.raises(NotFoundError) as error:
        evaluate(lambda batch: pytest.fail("It ran."), protocols)
    _, panoptic, ytvis = str(error.value).splitlines()
    assert "ocb_coco, ctrlo_coco_panoptic: " in panoptic and "convert coco_panoptic" in panoptic
    assert "ocl-data convert ytvis2021" in ytvis


def test_a_failure_loses_no_other_protocol(scenes, results):
    def only_images(batch):
        return by_colour({"image": batch["image"]})

    with pytest.raises(EvaluationError, match="videosaur_movi failed with KeyError") as error:
        evaluate(only_images, ["videosaur_movi", "spot_coco"], QUICK)
    assert error.value.results.scores == {"spot_coco": results.scores["spot_coco"]}
    assert error.value.results.table() in str(error.value)
    assert error.value.__cause__ is error.value.errors["videosaur_movi"]


def test_runs_give_the_mean_and_the_deviation(scenes, results):
    torch.manual_seed(0)
    both = evaluate([at_random, at_random], "spot_voc", QUICK)
    first, second = (run.scores["spot_voc"]["mbo"] for run in both.runs)
    assert first != second and both.scores["spot_voc"]["mbo"] == pytest.approx((first + second) / 2)
    assert both.deviations["spot_voc"]["mbo"] == pytest.approx(abs(first - second) / 2**0.5)
    loaded = [pickle.loads(pickle.dumps(run)) for run in both.runs]
    assert Results.of_runs(loaded).table() == both.table() and " ± " in both.table()
    with pytest.raises(ConfigError, match="same protocols"):
        Results.of_runs([both, results])
    [run] = loaded[0]._runs["spot_voc"]
    fewer = Results({"spot_voc": [replace(run, per_sample={"v0": run.per_sample["v0"]})]})
    with pytest.raises(ConfigError, match="only some have 'v1'"):
        Results.of_runs([both, fewer])


def test_the_worst_and_the_best_leave_out_skipped_samples(results):
    values = {key: found["mbo"] for key, found in results.per_sample["spot_coco"].items()}
    assert math.isnan(values.pop("004")) and math.isnan(values.pop("009"))
    assert results.worst("spot_coco", "mbo", 99) == sorted(values, key=values.get)
    assert results.best("spot_coco", "mbo", 1) == [max(values, key=values.get)]


def test_entries_are_named_by_their_protocols():
    on_e, mine = ["dataset=movi_e", "recipe=videosaur_movi"], {"overrides": "dataset=shapes"}
    changed = replace(PROTOCOLS["spot_voc"], without_objects="skip")
    entries = entries_of(["spot_coco", "videosaur_movi", on_e, changed], ["a=1"], "val")
    names = ["spot_coco", "videosaur_movi/movi_c", "videosaur_movi/movi_e", "custom"]
    assert [entry.name for entry in entries] == names
    assert entries[2].overrides == (*on_e, "a=1")
    assert [entry.name for entry in entries_of(on_e, (), "val")] == ["videosaur_movi"]
    [entry] = entries_of({"x": mine | {"protocol": Protocol(), "split": "test"}}, (), "val")
    assert (entry.name, entry.overrides, entry.split) == ("x", ("dataset=shapes",), "test")


@pytest.mark.parametrize(
    ("protocols", "overrides", "message"),
    [
        (["spot_cocoo"], (), "Did you mean 'spot_coco'"),
        ([["dataset=coco"]], (), "names no protocol"),
        (["spot_coco"], ["recipe=basic"], "brings its recipe"),
        (["spot_coco", "spot_coco"], (), "name each in a dict"),
        ([Protocol()], (), "brings no dataset"),
        ([], (), "is empty"),
    ],
)
def test_bad_entries_are_refused(protocols, overrides, message):
    with pytest.raises(ConfigError, match=message):
        evaluate(by_colour, protocols, overrides)
