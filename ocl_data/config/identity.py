"""Tells whether a transform is still the one that a column was derived with."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

_DEPTH = 8


def identity_of(transform: Any) -> str:
    """A digest of its code and settings. Files, model weights and mutable globals are not in it."""
    return xxhash.xxh3_64_hexdigest("\n".join(_describe(transform, _DEPTH)).encode())


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str | bytes | np.generic)


def _describe(value: Any, depth: int) -> Iterator[str]:
    if _is_constant(value):
        yield repr(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield xxhash.xxh3_64_hexdigest(value.tobytes())
    elif inspect.isfunction(value):
        yield from _function(value, depth)
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
        for part in _parts(value) if depth else ():
            yield from _describe(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, Mapping):
        return [part for entry in value.items() for part in entry]
    if isinstance(value, list | tuple):
        return list(value)
    if inspect.isclass(value) or inspect.ismodule(value):
        return []
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    call = inspect.getattr_static(type(value), "__call__", None)
    is_users = inspect.isfunction(call) and not call.__module__.startswith(("ocl_data.", "torch"))
    return [public, call if is_users else None]


def _function(function: Any, depth: int) -> Iterator[str]:
    """Its text, and the constants and the functions of its own module that it uses."""
    if function.__module__ and function.__module__.startswith("ocl_data."):
        yield function.__qualname__  # An upgrade of this package changes no column.
        return
    code, source = function.__code__, None
    if function.__name__ != "<lambda>":  # Whose source is a whole line of other code.
        with contextlib.suppress(OSError):
            source = inspect.getsource(function)
    constants = list(filter(_is_constant, code.co_consts))
    yield source or repr((code.co_code, code.co_names, constants))
    with contextlib.suppress(ValueError):  # A closure that is not filled yet.
        found = inspect.getclosurevars(function)
        used = {**found.globals, **found.nonlocals, **(function.__kwdefaults__ or {})}
        for value in (*(used[name] for name in sorted(used)), *(function.__defaults__ or ())):
            own = inspect.isfunction(value) and value.__module__ == function.__module__
            if _is_constant(value) or (own and depth and value is not function):
                yield from _describe(value, depth - 1)
