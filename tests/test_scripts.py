"""Users' programs, run as scripts in the way that this Python starts processes by default."""

import pytest

from tests.support import videos
from tests.support.data import ROOT, write
from tests.test_docs import BLOCK, folder, run_program  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.script, pytest.mark.usefixtures("folder")]

TRAIN = """
import pytorch_lightning as pl
import torch

import ocl_data


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.mean, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        self.seen += batch["__key__"]
        return (batch["video"] - self.mean).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


shards = "dataset.train_shards=outputs/clips"
sizes = "dataset.batch_size=2", "dataset.num_workers=2"
data = ocl_data.from_config("dataset=videos", "recipe=basic_video", shards, *sizes)
pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(model := Model(), data)
assert len(set(model.seen)) == len(model.seen) == 6, model.seen
"""


def test_a_folder_of_videos_converts_and_a_script_trains_on_it_with_two_workers(tmp_path):
    clips = {f"{n}.mp4": videos.encode(videos.moving(12, seed=n)) for n in range(6)}
    write(tmp_path / "clips", clips)
    convert = "convert videos --raw clips --out outputs/clips --workers 2 --samples-per-shard 2"
    run_program("-m", "ocl_data.cli", *convert.split())
    (tmp_path / "train.py").write_text(TRAIN)
    run_program("train.py")


def test_the_readme_runs_as_a_script(tmp_path):
    blocks = BLOCK.findall((ROOT / "README.md").read_text())
    run_program("-m", "ocl_data.cli", "convert", "shapes", "--samples", "64")
    (tmp_path / "example.py").write_text(next(code for kind, code in blocks if kind == "python"))
    run_program("example.py")
