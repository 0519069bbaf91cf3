"""Finds the random generators that a step holds itself, as those of Albumentations do."""

import contextlib
import functools
import itertools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ocl_data.plan.seeds import derive_seed

_KINDS = random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator
_ATOMS = str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor
# The classes and globals of these hold no generator for augmentation, and are slow to search.
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("ocl_data", "numpy", "scipy", "torch", "pytorch_lightning", "lightning", "transformers"),
    *("pydantic", "huggingface_hub", "yaml"),
}
_STANDARD_PRIVATE = sys.stdlib_module_names - {"builtins", "types", "functools", "argparse"}
_MAX_ENTRIES = 1_000  # Of one container. A longer one is data, which is costly to look through.
_MAX_VALUES = 100_000  # Of one step.
_Named = Iterable[tuple[str, Any]]


def global_generators() -> tuple[Any, ...]:
    legacy: Any = np.random.rand.__self__  # type: ignore[attr-defined]
    return random.random.__self__, legacy, legacy._bit_generator, torch.default_generator  # type: ignore[attr-defined]


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def set_seed(generator: Any, seed: int) -> None:
    if type(generator) is np.random.PCG64:  # NumPy's default. Its own seeding is far slower.
        state: Any = {"state": seed << 64 | derive_seed(seed, 0), "inc": derive_seed(seed, 1) | 1}
        generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif type(generator._bit_generator) is np.random.MT19937:
        generator.seed(divmod(seed, 1 << 32))
    else:
        seeded = np.random.RandomState(type(generator._bit_generator)(seed))
        generator.set_state(get_state(seeded))


class HeldGenerator(NamedTuple):
    """Within one step, those of a `group` were seeded alike on purpose, and go on drawing alike.

    A user may do that to flip an image and its mask together. But Albumentations copies the seed
    of a `Compose` to each transform in it, and those must not all draw alike. So below an object
    that has a generator in the same state, only those of one class form a group.
    """

    generator: Any
    path: str
    group: tuple[int, str]


def find(root: object) -> Iterator[HeldGenerator]:
    """The nearest come first, each under a path that is the same in every process."""
    shared = (*global_generators(), *torch.cuda.default_generators)
    seen = {id(value): value for value in shared}
    waiting, looked_at = deque([("", [root], frozenset[int]())]), 0
    while waiting and looked_at < _MAX_VALUES:
        path, holder, above = waiting.popleft()
        states, inner = set(), []
        for name, value in _contents(holder):
            looked_at += 1
            if issubclass(type(value), np.random.Generator):
                value = value.bit_generator
            if issubclass(type(value), (*_ATOMS, random.SystemRandom)) or id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), _KINDS):
                states.add(state := _digest(get_state(value)))
                group = state, type(holder).__name__ if state in above else ""
                yield HeldGenerator(value, f"{path}.{name}", group)
            else:
                inner.append((f"{path}.{name}", value))
        below = above | states
        waiting.extend((name, value, below) for name, value in inner)


def _digest(state: Any) -> int:
    plain = state.numpy() if isinstance(state, torch.Tensor) else state
    return xxhash.xxh3_64_intdigest(pickle.dumps(plain))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _contents(value: Any) -> _Named:
    """What a value refers to. No property of it, and no `__getattr__`, is run."""
    kind = type(value)
    if kind is types.FunctionType:
        return _of_function(value)
    if issubclass(kind, type):
        if _package(value.__module__) in _LIBRARIES:
            return ()
        return [*vars(value).items(), *_numbered(value.__bases__)]
    if kind in (staticmethod, classmethod):
        return [("function", value.__func__)]
    if kind is property:
        return [("function", value.fget)]
    if kind is types.MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if kind is types.BuiltinMethodType:
        return [("self", value.__self__)]
    if kind is types.ModuleType:
        return ()
    return [*_entries(value), *_attributes(value)]


def _numbered(values: Iterable[Any]) -> _Named:
    return [(str(n), value) for n, value in enumerate(itertools.islice(values, _MAX_ENTRIES))]


def _entries(value: Any) -> _Named:
    kind = type(value)
    if issubclass(kind, functools.partial):
        return [("function", value.func), *_numbered(value.args), *value.keywords.items()]
    if issubclass(kind, dict):
        return _numbered(dict.values(value))
    for container in (list, tuple, deque, set, frozenset):
        if issubclass(kind, container):
            return _numbered(container.__iter__(value))
    return ()


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if _package(kind.__module__) in _STANDARD_PRIVATE:  # Such as a logger or a thread.
        return
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(value)
    yield "class", kind


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that a function, or one inside it, names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _of_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            yield name, cell.cell_contents
    yield from _numbered(function.__defaults__ or ())
    yield from [*(function.__kwdefaults__ or {}).items(), *vars(function).items()]
    names = dict.fromkeys(_names_in(function.__code__))
    scopes = [function.__globals__]
    for scope in scopes:  # It grows by the modules that are named, to find `utils.rng` too.
        if _package(scope.get("__name__")) in _LIBRARIES:
            continue
        for name in filter(scope.__contains__, names):
            if type(value := scope[name]) is not types.ModuleType:
                yield name, value
            elif not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))
