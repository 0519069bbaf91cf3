import json

import pytest
import pytorch_lightning as pl

import ocl_data
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError
from tests.support.data import cli, keys, write_numbered
from tests.support.training import QUIET, Model


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return [write_numbered(tmp_path_factory.mktemp("data"), count) for count in (9, 5)]


def times(factor):
    return T.SimpleTransform({"x": lambda x: x * factor}, False)


def test_each_set_has_its_own_loader_steps_fields_and_batch_size(data):
    own = {"shards": data[1], "fields": "label", "batch_size": 5}
    sets = {
        "usual": data[0],
        "own": own | {"transforms": {"a": times(3), "b": None, "c": T.Take(4)}},
        "listed": {"shards": data[1], "transforms": [times(7)]},
        "left out": None,
    }
    steps = {"eval_transforms": {"a": times(2)}, "val_transforms": {"b": times(10)}}
    made = WebdatasetDataModule(None, sets, {"t": data[1]}, 4, num_workers=0, **steps)
    first = {name: next(iter(loader)) for name, loader in made.val_dataloader().items()}
    assert {name: batch["x"][1, 0] for name, batch in first.items()} == {
        "usual": 20,
        "own": 3,
        "listed": 140,
    }
    assert ["label" in batch for batch in first.values()] == [False, True, False]
    assert [len(loader) for loader in made.val_dataloader().values()] == [3, 1, 2]
    assert [sample["x"][0] for sample in made.test_data_iterator("t")] == [0, 2, 4, 6, 8]
    assert made.fingerprint("val/own") == ocl_data.open_shards(data[1]).fingerprint
    assert "label" in made.element_spec("val/own")
    with pytest.raises(ConfigError, match=r"one of \['val/usual', 'val/own', 'val/listed'\]"):
        made.fingerprint("val")


def test_lightning_evaluates_every_set_in_every_stage(data):
    class BySet(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            name = list(self.trainer.val_dataloaders)[dataloader_idx]
            self.log(name, batch["x"].mean(), add_dataloader_idx=False)

        def predict_step(self, batch, batch_idx, dataloader_idx):
            return batch

    made = WebdatasetDataModule(data[0], {"big": data[0], "small": data[1]}, None, 4, num_workers=0)
    trainer = pl.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    trainer.fit(BySet(), made)
    assert trainer.callback_metrics == {"big": 4, "small": 2}
    assert list(map(keys, trainer.predict(BySet(), made))) == [list("012345678"), list("01234")]


def test_sets_from_a_config_and_on_the_command_line(data):
    sets = f"dataset.val_shards={{a:'{data[0]}',b:{{shards:'{data[1]}',batch_size:1}}}}"
    overrides = "dataset=base", sets, "dataset.num_workers=0"
    found = json.loads(cli("info", *overrides, "--json").output)
    assert {name: info["batches"] for name, info in found.items()} == {"val/a": 1, "val/b": 5}
    assert list(json.loads(cli("info", *overrides, "--json", "--split", "val/b").output)) == [
        "val/b"
    ]
    assert "Did you mean 'val'" in cli("info", *overrides, "--split", "vall", ok=False).output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_shards": {}}, "names no set"),
        ({"val_shards": {"shards": "a"}}, "name of a setting"),
        ({"val_shards": {"a": {"shard": "a"}}}, "Did you mean 'shards'"),
        ({"val_shards": {"a": {"fields": ["x"]}}}, "needs `shards`"),
        ({"val_shards": {"a": {"shards": "a", "batch_size": 0}}}, "above zero"),
        ({"val_shards": {"a": {"shards": "a", "transforms": {"b": None}}}}, "no step 'b'"),
        ({"val_shards": {"a": "a"}, "val_fingerprint": "0"}, "its own `fingerprint`"),
        ({"val_shards": {"a": "a"}, "val_size": 3}, "`val_size`"),
        ({"train_shards": {"a": "a"}}, "give a `Mix`"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ConfigError, match=message):
        WebdatasetDataModule(**options).val_dataloader()


def test_a_set_can_pin_its_fingerprint(data):
    made = WebdatasetDataModule(val_shards={"a": {"shards": data[0], "fingerprint": "0" * 32}})
    with pytest.raises(DataError, match="holds other data"):
        made.val_dataloader()
