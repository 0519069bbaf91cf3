"""Finds out which trainer is calling. Trainers hand a loader no reference to themselves.

A Lightning callback cannot replace this. No hook says whether the fit loop or a user's hook is
iterating, none runs when a resumed epoch begins, and the `Tuner` takes callbacks away.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

_LIGHTNING = ("pytorch_lightning.", "lightning_fabric.", "lightning.pytorch.", "lightning.fabric.")


def _frames() -> Iterator[tuple[str, FrameType]]:
    """The callers from outside this package with their module names, the nearest first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not (module := frame.f_globals.get("__name__", "")).startswith("ocl_data."):
            yield module, frame
        frame = frame.f_back


class LightningCall(NamedTuple):
    trainer: Any  # None if no trainer is running.
    objects: list[Any]  # Lightning's objects whose methods led here, up to the one with a trainer.
    direct: bool  # Lightning itself made the call, and not a user's hook.

    def through(self, target: object) -> bool:
        return any(found is target for found in self.objects)


def lightning_call() -> LightningCall:
    objects, direct = [], next(_frames(), ("",))[0].startswith(_LIGHTNING)
    for module, frame in _frames():
        if module.startswith(_LIGHTNING) and frame.f_code.co_varnames[:1] == ("self",):
            objects.append(frame.f_locals["self"])
            if (trainer := getattr(objects[-1], "__dict__", {}).get("trainer")) is not None:
                return LightningCall(trainer, objects, direct)
    return LightningCall(None, objects, direct)


def in_batch_size_search() -> bool:
    return any(module.endswith(".tuner.batch_size_scaling") for module, _ in _frames())


def accelerator_call() -> tuple[Any, bool | None] | None:
    """The `Accelerator` that is preparing a loader, and its `device_placement` argument."""
    for module, frame in _frames():
        if module == "accelerate.accelerator" and frame.f_code.co_name == "prepare_data_loader":
            return frame.f_locals["self"], frame.f_locals.get("device_placement")
    return None
