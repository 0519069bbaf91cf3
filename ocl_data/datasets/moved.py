"""Lets DataModules that an earlier release pickled find the classes that have moved since."""

import sys
import types

from ocl_data.datasets.trainers.fit_progress import TrainerProgress

_MOVED = {"ocl_data.loading.lightning": {"TrainerProgress": TrainerProgress}}


def register() -> None:
    for name, classes in _MOVED.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(classes)
