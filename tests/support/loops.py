"""Training loops of Fabric, Accelerate and plain torch, as a program for each of several ranks."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ocl_data.datasets import WebdatasetDataModule
from tests.support.training import chain

EPOCHS, SAVE_AFTER = 2, 3


class FabricLoop:
    def __init__(self):
        from lightning_fabric import Fabric

        self.fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
        self.fabric.launch()

    def prepare(self, model, optimizer, *loaders):
        prepared = *self.fabric.setup(model, optimizer), *self.fabric.setup_dataloaders(*loaders)
        self.state = dict(zip(("model", "optimizer", "loader"), prepared, strict=False))
        return prepared

    def backward(self, loss):
        self.fabric.backward(loss)

    def save(self, path):
        self.fabric.save(path, self.state)

    def load(self, path):
        self.fabric.load(path, self.state)


class AccelerateLoop:
    def __init__(self):
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        self.prepare, self.backward = accelerator.prepare, accelerator.backward
        self.save, self.load = accelerator.save_state, accelerator.load_state


class OtherBackendLoop:
    """The process group is not called gloo, as under NCCL, and no second one can be made."""

    def __init__(self):
        if not dist.is_initialized():
            dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
            dist.init_process_group("other")
            dist.new_group = None

    def prepare(self, model, optimizer, *loaders):
        self.stateful = model, loaders[0]
        return model, optimizer, *loaders

    def backward(self, loss):
        loss.backward()

    def save(self, path):
        torch.save([part.state_dict() for part in self.stateful], f"{path}{dist.get_rank()}")

    def load(self, path):
        for part, state in zip(self.stateful, torch.load(f"{path}{dist.get_rank()}"), strict=True):
            part.load_state_dict(state)


def train(kind, data, steps, checkpoint, resume):
    seed = int(os.environ["RANK"]) + 10 * resume  # Rank 0's wins, and a checkpoint's over that.
    made = WebdatasetDataModule(data, data, None, 4, None, chain(steps), None, 1, seed=seed)
    loaders = made.train_dataloader(), made.val_dataloader()  # At first, before there are ranks.
    loop, model = kind(), torch.nn.Linear(3, 1)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    model, optimizer, loader, val = loop.prepare(
        model, torch.optim.SGD(model.parameters(), 1e-5), *loaders
    )
    if resume:
        loop.load(checkpoint)
    epochs = [[] for _ in range(EPOCHS)]
    for epoch in epochs:
        for batch in loader:
            epoch.append((batch["__key__"], batch["noise"].tolist()))
            optimizer.zero_grad()
            loop.backward((model(batch["x"]) - batch["noise"][:, None]).square().mean())
            optimizer.step()
            if not resume and sum(map(len, epochs)) == SAVE_AFTER:
                loop.save(checkpoint)
                dist.barrier()
    weights = [parameter.tolist() for parameter in model.parameters()]
    return {"epochs": epochs, "weights": weights, "val": [k for b in val for k in b["__key__"]]}


def main(name, data, folder):
    kind = {"fabric": FabricLoop, "accelerate": AccelerateLoop, "other": OtherBackendLoop}[name]
    runs = {
        steps: [train(kind, data, steps, Path(folder, steps), resume) for resume in (False, True)]
        for steps in ("planned", "uneven")
    }
    Path(folder, f"rank{os.environ['RANK']}.json").write_text(json.dumps(runs))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
