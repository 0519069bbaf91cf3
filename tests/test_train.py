import re
import shlex

import pytest
from PIL import Image

from tests.support.data import cli, python
from tests.support.encoders import OWN
from tests.support.recipes import write_dataset


@pytest.mark.slow
def test_it_fits_and_validates_on_real_coco(coco, tmp_path):
    settings = ["dataset.batch_size=8", "trainer.max_steps=8", f"output_dir={tmp_path}"]
    environment = {"DATASET_PREFIX": str(coco.parent)}
    result = python(
        "scripts/train.py", "dataset=coco", "recipe=dinosaur_coco", *settings, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert all(f"val/{name} " in result.stdout for name in ("fg_ari", "mbo", "miou"))
    assert Image.open(tmp_path / "slots.png").height > 700


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "message"),
    [(None, "DATASET_PREFIX is not set"), ("nowhere", "ocl-data convert shapes")],
)
def test_bad_input_gets_one_line(tmp_path, prefix, message):
    result = python(
        "scripts/train.py", f"output_dir={tmp_path}", env=prefix and {"DATASET_PREFIX": prefix}
    )
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "recipe", "score"),
    [("coco", "spot_coco", "mbo_class"), ("movi_c", "videosaur_movi", "image_fg_ari")],
)
def test_it_reconstructs_features_and_scores_them_under_the_protocol(
    tmp_path, dataset, recipe, score
):
    overrides = [*write_dataset(dataset, tmp_path / "data"), f"recipe={recipe}", *OWN]
    overrides += ["dataset.image_size=16", "dataset.batch_size=2", "dataset.num_workers=0"]
    command = "scripts/train.py", *overrides, "trainer.max_steps=4", f"output_dir={tmp_path}"
    [line] = re.findall("`ocl-data (precompute .*?)`", python(*command).stderr)
    cli(*shlex.split(line), "--workers", 0)
    result = python(*command)
    assert result.returncode == 0 and f"val/{score} " in result.stdout, result.stderr
    assert (tmp_path / "slots.png").exists()
