"""A model that records what it is given, and a program that trains it on several ranks."""

import importlib
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import lightning.pytorch
import pytorch_lightning
import torch

from ocl_data import transforms as T
from ocl_data.datasets import Mix, WebdatasetDataModule
from tests.support.data import jitter

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Recording:
    log_in_hook = False

    def __init__(self, folder=None, kill_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3))
        self.folder, self.kill_at = folder, kill_at
        self.steps, self.validated = [], []

    def note(self, **entry):
        if self.folder:
            with open(f"{self.folder}/rank{self.global_rank}.jsonl", "a") as file:
                file.write(json.dumps(entry) + "\n")

    def training_step(self, batch, batch_idx):
        if self.global_step == self.kill_at:
            self.trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        noise = batch.get("noise", torch.zeros(len(batch["x"])))
        self.steps.append((batch["__key__"], noise.tolist()))
        self.note(step=self.steps[-1], epoch=self.current_epoch)
        return ((self.weight - batch["x"][:, :3] / 100 - noise[:, None]) ** 2).mean()

    def validation_step(self, batch, batch_idx):
        size = batch["batch_size"]
        self.log("mean", batch["x"][:, 0].double().mean(), sync_dist=True, batch_size=size)
        self.note(val=batch["__key__"])

    test_step = validation_step

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        if self.log_in_hook:
            self.log("late", 1.0, sync_dist=True)

    def on_validation_end(self):
        self.validated.append(len(self.steps))
        self.note(mean=float(self.trainer.callback_metrics.get("mean", -1)))

    def on_train_end(self):
        self.note(weight=self.weight.tolist())

    def predict_step(self, batch, batch_idx):
        return batch["__key__"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Model(Recording, pytorch_lightning.LightningModule):
    pass


class OtherModel(Recording, lightning.pytorch.LightningModule):
    pass


MODELS = {"pytorch_lightning": Model, "lightning.pytorch": OtherModel}


def uneven(samples):
    """Rank 0 keeps a third of its samples."""
    step = 3 if os.environ.get("LOCAL_RANK", "0") == "0" else 1
    return (sample for number, sample in enumerate(samples) if number % step == 0)


def low_keys(samples):
    return (sample for sample in samples if int(sample["__key__"]) < 3)


def chain(name):
    steps = {
        "planned": dict,
        "uneven": lambda: {"a": T.Stream(uneven)},
        "low_keys": lambda: {"a": T.Stream(low_keys)},
        "mixup": lambda: {"a": T.Mixup(["x"], buffer_size=4)},
        "bucket": lambda: {"a": T.Bucket("x", budget=24)},
    }
    return steps[name]() | {"b": T.Map(jitter, ["x"], False)}


def main(runs):
    """Several runs in one set of processes, since starting those takes longest."""
    for run in runs:
        family = run.get("family", "pytorch_lightning")
        pl, folder = importlib.import_module(family), Path(run["folder"])
        folder.mkdir(exist_ok=True)
        pl.seed_everything(run.get("seed", 0) + int(os.environ.get("LOCAL_RANK", 0)), verbose=False)
        data = dict(run["data"])
        if "mix" in data:
            data["train_shards"] = Mix(**data.pop("mix"))
        module = WebdatasetDataModule(
            train_transforms=chain(run.get("chain", "planned")),
            eval_transforms=chain(run.get("eval_chain", "planned")),
            **data,
        )
        if run.get("look_first") and os.environ.get("LOCAL_RANK", "0") == "0":
            len(module.train_dataloader())  # On one rank, before there are others.
        model = MODELS[family](str(folder), run.get("kill_at"))
        model.log_in_hook = run.get("log_in_hook", False)
        saving = pl.callbacks.ModelCheckpoint(
            folder, "{step}", save_top_k=-1, every_n_train_steps=1
        )
        trainer = pl.Trainer(callbacks=[saving], **QUIET | run["trainer"])
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for stage in run.get("stages", ["fit"]):
                    resume = {"ckpt_path": run.get("ckpt")} if stage == "fit" else {}
                    given = {"datamodule": module}
                    if run.get("bare"):  # Made before the trainer has started its ranks.
                        given = {"train_dataloaders": module.train_dataloader()}
                        given["val_dataloaders"] = module.val_dataloader()
                    getattr(trainer, stage)(model, **given, **resume)
            model.note(warnings=[str(warning.message) for warning in caught])
        except ValueError as error:
            model.note(error=str(error))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
