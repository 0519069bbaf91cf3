"""The set-ups whose results a release has pinned. They use only the public interface."""

import hashlib
import random

import numpy as np
import pytorch_lightning as pl
import torch

from ocl_data import open_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import Mix, WebdatasetDataModule

SPLIT, OTHER, PACKED = "split", "other", "packed.tgz"  # Relative to the folder of pinned data.
VIDEOS = "videos"


def noise(sample):
    drawn = [torch.rand(1).item(), random.random(), np.random.rand()]
    return sample | {"noise": np.float32(drawn)}


def batch_noise(batch):
    return batch | {"batch_noise": np.random.rand(2)}


def total(sample):
    return {"total": int(sample["x"].sum())}


def is_not_two(label):
    return label != 2


def odd_twice(samples):
    for sample in samples:
        yield sample
        if sample["label"] % 2:
            yield sample | {"__key__": sample["__key__"] + "b"}


def brightness(sample):
    levels = sample["video"].mean((1, 2, 3)).astype(np.float32)
    return {"levels": levels, "x": levels[:2], "both": np.stack([levels[:2], -levels[:2]])}


def _of_videos(*leading, **options):
    return lambda: (list(leading), {"train_shards": VIDEOS, "val_shards": VIDEOS} | options)


def _mix(second):
    return Mix({"a": {"shards": SPLIT, "weight": 2}, "b": {"shards": second}}, 21)


# Name to the leading steps, and other arguments of the DataModule.
CASES = {
    "shuffle": lambda: ([], {"fields": ["total"]}),
    "stored order": lambda: ([], {"shuffle_train": False}),
    "window": lambda: ([], {"shuffle": "window", "shuffle_window": 2}),
    "slices": lambda: ([T.SampleSlices(2, ["video"], per_epoch=True)], {}),
    "clips": lambda: ([T.SplitConsecutive(2, ["video"])], {"shuffle": "window"}),
    "random clip": lambda: (
        [
            T.Map(P.RenameFields({"video": "clip"}), ["video"], False),
            T.SampleConsecutive(2, ["clip"]),
        ],
        {},
    ),
    "filter": lambda: ([T.Filter(is_not_two, ["label"])], {}),
    "counted": lambda: ([T.Skip(2), T.Take(9), T.Repeat(2)], {}),
    "balance": lambda: ([T.Balance("label", {0: 3, 1: 1}, 20)], {}),
    "bucket": lambda: ([T.Bucket("tokens", n_buckets=3)], {"use_autopadding": True}),
    "budget": lambda: ([T.Bucket("tokens", budget=16)], {"use_autopadding": True}),
    "mix": lambda: ([], {"train_shards": _mix(OTHER)}),
    "streamed": lambda: ([T.Stream(odd_twice, ["label"]), T.Shuffle(5)], {}),
    "streamed with a size": lambda: ([T.Stream(odd_twice, ["label"])], {"train_size": 24}),
    "streamed by workers": lambda: ([T.Stream(odd_twice, ["label"])], {"num_workers": 2}),
    "streamed slices": lambda: ([T.Shuffle(3), T.SplitConsecutive(2, ["video"]), T.Take(20)], {}),
    "streamed bucket": lambda: (
        [T.Shuffle(3), T.Bucket("tokens", buffer_size=8)],
        {"use_autopadding": True},
    ),
    "streamed mix": lambda: ([], {"train_shards": _mix(PACKED)}),
    "no index": lambda: ([], {"train_shards": PACKED}),
    "video clips": _of_videos(T.SampleClips(3, ["video", "levels"], clips_per_video=2)),
    "split videos": _of_videos(T.SplitClips(4, ["video", "levels"], remainder="pad")),
    "video frames": _of_videos(T.SampleSlices(2, ["video"]), shuffle="window"),
    "orientation": _of_videos(T.PickOrientation(["both"])),
    "two splits": lambda: ([], {"train_shards": [SPLIT, OTHER]}),
    "part of a split": lambda: ([], {"train_shards": open_shards(SPLIT)[3:14]}),
    "list": lambda: ([], {"train_shards": [{"x": np.float32([n, 1])} for n in range(10)]}),
    "present": lambda: ([T.FilterPresent(["label"])], {"train_shards": [SPLIT, OTHER]}),
    "with a size": lambda: ([], {"train_size": 12}),
}
# Planned cases that are also resumed from one rank on two, and from two on one.
ON_OTHER_RANKS = (
    "shuffle",
    "window",
    "slices",
    "filter",
    "balance",
    "budget",
    "mix",
    "video clips",
)
# Name to a case, the hook and its call in which a checkpoint is saved, and the trainer's limit.
CHECKPOINTS = {
    "mid-epoch": ("shuffle", "on_train_batch_end", 10, {"max_epochs": 3}),
    "last-batch": ("filter", "on_train_batch_end", 5, {"max_epochs": 3}),
    "validation-end": ("window", "on_validation_end", 1, {"max_epochs": 3}),
    "epoch-end": ("slices", "on_train_epoch_end", 1, {"max_epochs": 2}),
    "epoch-end-by-steps": ("balance", "on_train_epoch_end", 1, {"max_steps": 16}),
    "streamed": ("streamed", "on_train_batch_end", 4, {"max_epochs": 2}),
    "accumulating": (
        "mix",
        "on_train_batch_end",
        3,
        {"max_epochs": 2, "accumulate_grad_batches": 2},
    ),
    "stopped": ("bucket", "on_train_epoch_end", 1, {"max_epochs": 2}),
    "stopped-by-steps": ("bucket", "on_train_epoch_end", 1, {"max_steps": 12}),
    "videos": ("video clips", "on_train_batch_end", 6, {"max_epochs": 3}),
}


def module(name, **options):
    leading, own = CASES[name]()
    steps = [*leading, T.Map(noise, ["x"], False), T.Map(batch_noise, [], True)]
    usual = {"train_shards": SPLIT, "val_shards": SPLIT, "batch_size": 3, "num_workers": 0}
    chains = {"train_transforms": steps, "eval_transforms": steps}
    return WebdatasetDataModule(**usual | chains | own | options)


def describe(batch):
    """The keys, and a digest of every name, dtype, shape and value."""
    digest = hashlib.sha256()
    for name, value in sorted(batch.items()):
        array = np.asarray(value)
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return f"{' '.join(batch['__key__'])}: {digest.hexdigest()[:12]}"


def passes(loader, count):
    return [[describe(batch) for batch in loader] for _ in range(count)]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        self.seen.append(describe(batch))
        return (self.weight - 1) ** 2

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(data, checkpoint=None, **options):
    """The batches that a trainer is given."""
    model = Model()
    pl.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    ).fit(model, datamodule=data, ckpt_path=checkpoint)
    return model.seen
