import pytest
from PIL import Image

from tests.support.data import python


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
