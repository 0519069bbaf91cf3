import re

import pytest
from hydra.core.global_hydra import GlobalHydra

from ocl_data.cli import main
from ocl_data.convert import registry
from tests.support.data import cli


def test_every_command_has_help_with_an_example():
    commands = [
        [],
        *([name] for name in main.list_commands(None)),
        *(["convert", n] for n in registry.all_sources()),
    ]
    for command in commands:
        assert "Example:\n" in cli(*command, "--help").output


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("convrt", "convert"),
        ("convert movic", "movi_c"),
        ("convert shapes --sample 3", "--samples"),
        ("convert shapes --splits trian", "train"),
        ("info dataset=shape", "shapes"),
        ("info dataset=shapes dataset.fields=[imgae]", "image"),
        ("info dataset=shapes batch_size=3", "dataset.batch_size"),
        ("info dataset=shapes dataset.multiprocessing_context=spwan", "spawn"),
        (
            "info dataset=shapes "
            "+dataset.train_transforms.a={_target_:ocl_data.transforms.Mixup,fields:[imge]}",
            "image",
        ),
        ("preview dataset=shapes --fields msk", "mask"),
        ("preview SHAPES/val --fields msk", "mask"),
        ("derive SHAPES/val a reencoded_25", "reencoded_256"),
    ],
)
def test_a_typo_suggests_the_nearest_name(shapes, words, meant):
    output = cli(*words.replace("SHAPES", str(shapes)).split(), ok=False).output
    # Click 8.2 has its own words for a flag with several near ones.
    assert re.search(f"(Did you mean|Possible options:).*{meant}", output), output


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset=null", "Name a dataset"),
        ("dataset.seed=abc", "dataset.seed must be a number"),
        ("dataset.batch_size=1000", "fewer than one batch"),
        ("dataset.eval_spec={image:{dtype:int16,shape:[null,64,64,3]}}", "int16"),
    ],
)
def test_info_fails_on_a_config_that_cannot_run(shapes, override, message):
    assert message in cli("info", "dataset=shapes", override, ok=False).output
    assert not GlobalHydra.instance().is_initialized()


def test_the_override_that_is_suggested_for_a_numbered_step_works(shapes):
    base = "info", "dataset=shapes", "recipe=basic", "--split", "train"
    dotted = "dataset.train_transforms.03_preprocessing.transforms.image.size=8"
    [advice] = re.findall("Write '(.*)'", cli(*base, dotted, ok=False).output)
    assert "float32[32, 3, 8, 8]" in cli(*base, advice).output


def test_list_says_what_is_converted(shapes):
    output = cli("list").output
    assert re.search(r"^  shapes +train,val ", output, re.M) and re.search(
        r"^  coco +- ", output, re.M
    )
    assert "dinosaur_coco " in output and "reencoded_256" in output


def test_progress_is_quiet_without_a_terminal(tmp_path):
    assert cli("convert", "shapes", "--samples", 16, "--workers", 0, "--out", tmp_path).stderr == ""
