import gc
import threading

import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import torch

from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.loading.workers import memory
from ocl_data.loading.workers.pinning import pinned
from tests.support.data import assert_same, python
from tests.support.training import QUIET, Model

IMAGES = [
    {"image": np.full((64, 64, 3), n, np.uint8), "x": np.ones(3, np.float32)} for n in range(240)
]
TO_FLOAT = T.SimpleTransform({"image": P.NormalizeImage(std=1 / 255)}, False)


def module(steps=(TO_FLOAT,), workers=2, **options):
    return WebdatasetDataModule(IMAGES, IMAGES, None, 4, None, steps, steps, workers, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "keep", [lambda t: t, lambda t: t[:, 1, 5], lambda t: t.numpy()[:, 2], torch.Tensor.detach]
)
def test_what_is_kept_stays_intact(workers, keep):
    before = psutil.Process().num_fds()
    kept = [keep(batch["image"]) for batch in module(workers=workers).val_dataloader()]
    values = np.concatenate([np.asarray(part).reshape(4, -1) for part in kept])
    assert (values == np.arange(240)[:, None]).all()
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("workers", [0, 2])
def test_memory_is_recycled_when_only_small_fields_are_kept(workers):
    kept = [(b["x"], b["image"].data_ptr()) for b in module(workers=workers).val_dataloader()]
    assert len({address for _, address in kept}) <= 8 < len(kept)


def test_persistent_workers_stay_flat_and_give_back_what_was_hoarded():
    loader, sizes = module(persistent_workers=True).val_dataloader(), []
    others = set(psutil.Process().children())

    def mapped(process):
        return {m.addr for m in process.memory_maps(grouped=False) if "ocl_data-batch" in m.path}

    gc.collect()
    inherited = mapped(psutil.Process())  # A fork copies the batches that other tests hold.
    hoard = list(loader)
    del hoard
    for _ in range(20):
        for _ in loader:
            pass
        workers = set(psutil.Process().children()) - others
        sizes.append(sum(worker.memory_info().rss for worker in workers))
    slabs = [len(mapped(worker) - inherited) for worker in workers]
    loader.close()
    assert sizes[-1] - sizes[3] < 3e6 and max(slabs) <= 16


def test_a_result_that_a_step_keeps_is_no_part_of_the_batch():
    kept = {}

    def cached(sample):
        return {"image": kept.setdefault(sample["__key__"], P.NormalizeImage()(sample["image"]))}

    loader = module([T.Map(cached, [], False)], 0).val_dataloader()
    assert_same(*([batch["image"].add_(1).clone() for batch in loader] for _ in range(2)))


def test_a_lent_row_that_another_field_shares_is_not_written_over():
    copy = T.DuplicateFields({"image": "original"}, False)
    shift = T.SimpleTransform({"image": P.Denormalize([1], [1])}, False)
    for batch in module([TO_FLOAT, copy, shift], 0).val_dataloader():
        assert batch["original"].mean((1, 2, 3)).tolist() == list(map(int, batch["__key__"]))
        assert torch.equal(batch["image"], batch["original"] + 1)


def test_a_step_that_changes_or_shares_its_place_in_the_batch():
    def keep_both(sample):
        made = P.NormalizeImage(std=1 / 255)(sample["image"])
        return {"image": made + 1, "inner": {"original": made}}

    for steps in (
        [T.Map(keep_both, [], False)],
        [
            TO_FLOAT,
            T.Map(
                lambda s: {"image": s["image"] + 1, "inner": {"original": s["image"]}}, [], False
            ),
        ],
    ):
        for number, batch in enumerate(module(steps, 0).val_dataloader()):
            wanted = list(range(4 * number, 4 * number + 4))
            assert batch["inner"]["original"].mean((1, 2, 3)).tolist() == wanted
            assert (batch["image"] - 1).mean((1, 2, 3)).tolist() == wanted


def test_any_tensor_of_a_batch_step_crosses_over():
    def odd(batch):
        image = batch["image"]
        many = [image + number for number in range(400)]
        return {
            "view": image[1:, :, ::2].mT,
            "half": image.bfloat16().float(),
            "none": image[:0],
            "one": image.sum() > 0,
            "many": many,
        }

    steps = [T.Take(8), TO_FLOAT, T.Map(odd, [], True)]
    assert_same(list(module(steps).val_dataloader()), list(module(steps, 0).val_dataloader()))


def test_without_shared_memory_batches_go_through_the_socket(monkeypatch):
    def refuse(size):
        raise OSError("no space left")

    wanted = list(module().val_dataloader())
    monkeypatch.setattr(memory, "new_file", refuse)
    assert_same(list(module().val_dataloader()), wanted)


@pytest.mark.slow
def test_dev_shm_is_never_used_and_a_kill_leaves_no_worker():
    program = """
import os, psutil
from tests.loading.workers.test_memory import module
batches = iter(module().val_dataloader())
batch = next(batches)
workers = psutil.Process().children()
assert "/dev/shm" not in str([p.memory_maps() for p in (psutil.Process(), *workers)])
print(*(worker.pid for worker in workers), flush=True)
os.kill(os.getpid(), 9)
"""
    result = python("-c", program, timeout=90)  # Returns once the workers have closed its pipes.
    assert result.returncode == -9 and len(result.stdout.split()) == 2, result.stderr


def test_pinning_copies_out_of_the_recycled_memory_on_its_own_thread(monkeypatch):
    threads = set()

    def pin(tensor):
        threads.add(threading.current_thread().name)
        return tensor.clone()

    wanted = list(module().val_dataloader())
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    assert_same(list(pinned(iter(module().val_dataloader()))), wanted)
    assert threads == {"ocl_data-pin_0"}


class Hooked(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert batch["image"].dtype == torch.uint8
        return batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert (batch["image"].dtype, batch["image"].shape) == (torch.float32, (4, 3, 64, 64))
        self.seen = [*getattr(self, "seen", []), batch["noise"].tolist()]
        return batch


@pytest.mark.filterwarnings("error:You have overridden `on_after")
def test_device_steps_run_after_the_transfer_and_before_the_models_hook():
    steps = {
        "a": T.SimpleTransform({"image": P.NormalizeImage()}, True),
        "b": T.Map(lambda batch: batch | {"noise": torch.rand(4)}, ["x"], True),
    }
    made, model, state = module((), 0, device_transforms=steps), Hooked(), torch.get_rng_state()
    pl.Trainer(max_steps=3, limit_val_batches=0, enable_checkpointing=False, **QUIET).fit(
        model, made
    )
    assert len(set(map(tuple, model.seen))) == 3 and torch.equal(state, torch.get_rng_state())
    again = module((), 0, device_transforms=steps)
    assert (
        again.apply_device_transforms(next(iter(again.train_dataloader())))["noise"].tolist()
        == model.seen[0]
    )
    with pytest.raises(ConfigError, match="batch_transform=True"):
        module(device_transforms=[TO_FLOAT])


def test_normalising_and_one_hot_take_tensors_of_any_device():
    ids = np.random.default_rng(0).integers(0, 4, (2, 5, 5, 1), np.uint8)
    step = P.IntegerToOneHotMask(False, max_instances=3)
    assert_same(step(torch.from_numpy(ids)).numpy(), step(ids))
    made = P.NormalizeImage([0.1, 0.2, 0.3], 0.5)(
        torch.empty(2, 5, 6, 3, dtype=torch.uint8, device="meta")
    )
    assert (made.shape, made.dtype, made.is_contiguous()) == ((2, 3, 5, 6), torch.float32, True)
