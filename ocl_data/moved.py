"""Lets pickles of an earlier release find the classes that have moved or been renamed since."""

import importlib.abc
import importlib.machinery
import pkgutil
import sys
from types import ModuleType

# Each module that is gone, with the new place of each name that a pickle may hold.
_MOVED = {
    "config.deriving": {"derive": "columns.derive:derive"},
    "convert.derive": {"drop_column": "columns.writing:drop_column"},
    "loading.lightning": {"TrainerProgress": "datasets.trainers.fit_progress:TrainerProgress"},
    "loading.plan": {"Leg": "plan.dealing:EpochSegment"},
    "loading.progress": {"Layout": "plan.state:Layout", "Position": "plan.state:Position"},
    "loading.supply": {"Running": "loading.workers.pool:WorkerOptions"},
    "preview": {"pages": "inspect.pages"},
    "preview.shown": {"Shown": "shards.view:Shown", "show": "inspect.pages:show"},
    "shards.compact": {"compact": "columns.compact:compact"},
    "shards.update": {"update": "columns.update:update"},
    **{f"transforms.{name}": {} for name in ("basic", "counting", "slicing")},
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, *_: object, **__: object
    ) -> importlib.machinery.ModuleSpec | None:
        known = name.startswith("ocl_data.") and name.removeprefix("ocl_data.") in _MOVED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if known else None

    def exec_module(self, module: ModuleType) -> None:
        places = _MOVED[module.__name__.removeprefix("ocl_data.")]
        steps = importlib.import_module("ocl_data.transforms")
        found = {name: pkgutil.resolve_name(f"ocl_data.{to}") for name, to in places.items()}
        vars(module).update(found or {name: getattr(steps, name) for name in steps.__all__})


sys.meta_path.append(_Finder())
