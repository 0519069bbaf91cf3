"""Evaluates on several ranks, and saves what each found: `on_ranks.py FOLDER WORLD`."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ocl_data import evaluate
from ocl_data.errors import EvaluationError
from tests.evaluation.scenes import QUICK, by_colour


class Wrapped(torch.nn.BatchNorm1d):
    """It has buffers, which `DistributedDataParallel` sends to all ranks in each call."""

    def forward(self, batch):
        if dist.get_rank() == 1 and batch["protocol"][0] == "spot_voc":
            raise ArithmeticError("only here")
        return by_colour(batch)


def main(rank, folder, world):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=world)
    tars = f"dataset.val_shards={folder}/tars/*.tar"
    protocols = {
        "spot_voc": "spot_voc",
        "spot_coco": "spot_coco",
        "videosaur_movi": "videosaur_movi",
        "streamed": ["recipe=spot_coco", tars],
    }
    model = torch.nn.parallel.DistributedDataParallel(Wrapped(1))
    try:
        evaluate(model, protocols, [*QUICK, "dataset.eval_batch_size=2"])
    except EvaluationError as error:
        found = [str(error), error.results.scores, error.results.per_sample]
        (folder / f"{rank}.json").write_text(json.dumps(found))
        if rank == 0:
            for name in ("spot_coco", "streamed"):
                error.results.figure(folder / f"{name}.png", ["010"], protocol=name)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    world = int(sys.argv[2])
    arguments = Path(sys.argv[1]), world
    torch.multiprocessing.start_processes(main, arguments, world, start_method="fork")
