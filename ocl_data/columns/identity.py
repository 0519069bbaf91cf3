"""A digest that tells whether a transform is still the one that a column was derived with.

The digest covers everything that can be reached from the transform: code, closures, globals,
attributes, classes, arrays and tensors. It stops at libraries. Those of `Origin.PLATFORM` count by
name, so that upgrading them changes nothing, and other installed ones by their source file.
"""

import argparse
import builtins
import copyreg
import functools
import importlib.util
import inspect
import pickle
import sys
import threading
import types
import weakref
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
import xxhash
from omegaconf import OmegaConf

from ocl_data.loading.introspection import (
    Origin,
    Uses,
    closure,
    is_importable,
    origin_of,
    source_file,
)
from ocl_data.types import Array

# Digests of different schemes cannot be compared. Raise the number whenever the digest of an
# unchanged transform changes. Bytecode differs between versions of Python.
SCHEME = f"3-{sys.implementation.cache_tag}-"

_ATOMS = (type(None), bool, float, complex, type(...), type(NotImplemented))
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHED_FUNCTION = type(functools.cache(int))
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_HEAP_TYPE = 1 << 9  # In a class's flags: it was made at run time.
_SET_DEPTH = 4  # Objects that refer to each other through sets take exponential time beyond it.


class UnknownIdentityError(Exception):
    """The transform holds something whose state cannot be read, such as an open file."""


def identity_of(transform: Any) -> str:
    """The same in every process for the same code and settings, and different for any others."""
    return SCHEME + _Walk({}, 0).digest(transform)


def _as_bytes(value: Any) -> bytes | None:
    """The bytes of a value that has no parts."""
    kind = type(value)
    if kind in (bytes, bytearray):
        return bytes(value)
    if kind is str:
        return str.encode(value, errors="surrogatepass")
    if kind is int:
        return hex(value).encode()
    return repr(value).encode() if kind in _ATOMS else None


class _Walk:
    """Hashes a graph of objects depth first, on a stack of its own, so no depth is too great."""

    def __init__(self, seen: MutableMapping[int, tuple[int, Any]], count: int, depth: int = 0):
        self._seen = seen  # By id: the number of the visit, and the object, to keep its id taken.
        self._count, self._depth = count, depth

    def digest(self, root: Any) -> str:
        digest, stack = xxhash.xxh3_128(), [root]
        while stack:
            value = stack.pop()
            if (data := _as_bytes(value)) is not None:
                digest.update(f"{type(value).__name__} {len(data)}:".encode())
                digest.update(data)
                continue
            try:
                parts = self._parts(value)
            except UnknownIdentityError:
                raise
            except Exception as error:
                raise UnknownIdentityError(
                    f"it holds a {type(value).__qualname__} that cannot be compared ({error})"
                ) from error
            digest.update(f"parts {len(parts)}:".encode())
            stack += reversed(parts)
        return digest.hexdigest()

    def _parts(self, value: Any) -> list[Any]:
        """What a value is made of. The first part says what kind of value it is."""
        kind = type(value)
        if kind is tuple:
            return ["tuple", *value]
        if kind is frozenset:
            return ["frozenset", *self._unordered(value)]
        if kind is types.CodeType:
            return _code(value)
        if isinstance(value, np.dtype):
            return ["dtype", repr(value.descr if value.names else (value.str, str(value)))]
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        if (named := _library_name(value)) is not None:
            return named
        self._seen[id(value)] = self._count, value
        self._count += 1
        if isinstance(value, set | frozenset):
            return ["set", kind, _sorted(getattr(value, "__dict__", {})), *self._unordered(value)]
        if kind is list:
            return ["list", *value]
        if kind in (dict, types.MappingProxyType):
            return ["dict", *value.items()]
        return _contents(value)

    def _unordered(self, items: Iterable[Any]) -> list[str]:
        """Digests in an order that does not depend on the hash seed."""
        if self._depth == _SET_DEPTH:
            raise ValueError(f"sets are nested more than {_SET_DEPTH} deep")
        walk = functools.partial(_Walk, count=self._count, depth=self._depth + 1)
        return sorted(walk(ChainMap({}, self._seen)).digest(item) for item in items)


def _sorted(attributes: Any) -> tuple[tuple[str, Any], ...]:
    return tuple((name, attributes[name]) for name in sorted(attributes))


def _checksum(data: Array) -> str:
    return xxhash.xxh3_128_hexdigest(data.data)


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "ocl_data"


def _library_name(value: Any) -> list[Any] | None:
    """What stands for a library's module, class or function. None for anything else."""
    if isinstance(value, types.ModuleType):
        module, name = value.__name__, ""
    elif isinstance(value, type | types.FunctionType | _CACHED_FUNCTION):
        module, name = value.__module__, value.__qualname__
        if isinstance(value, type) and not value.__flags__ & _HEAP_TYPE:
            return ["name", module, name]
        if not is_importable(value):
            return None
    else:
        return None
    if (origin := origin_of(module)) is Origin.USER:
        return None
    if origin is Origin.PLATFORM:  # Our code may move between the files of one part.
        return ["name", module.split(".")[:2] if _is_ours(module) else module, name]
    settings = {}
    if isinstance(value, types.FunctionType):  # A program may have set its module's constants.
        used = Uses(value.__code__).read & value.__globals__.keys()
        public = {name: value.__globals__[name] for name in used if name[0] != "_"}
        settings = {name: v for name, v in public.items() if _as_bytes(v) is not None}
    modules = [module, *(base.__module__ for base in getattr(value, "__mro__", ())[1:])]
    files = [source_file(sys.modules[m]) for m in modules if origin_of(m) is Origin.INSTALLED]
    return ["name", module, name, files, _sorted(settings)]


def _contents(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        return _function(value)
    if isinstance(value, type):
        return _class(value)
    if isinstance(value, types.ModuleType):  # Any of its globals may be used.
        return ["module", _sorted({n: v for n, v in vars(value).items() if n[:2] != "__"})]
    if isinstance(value, types.MethodType):
        return ["method", value.__func__, value.__self__]
    if isinstance(value, _CACHED_FUNCTION) and value.cache_info().currsize:
        raise UnknownIdentityError("it uses results that `functools` has cached")
    if type(value).__module__.startswith("numba."):  # It compiles in old values of globals.
        raise UnknownIdentityError("it uses code that Numba compiles")
    if isinstance(value, staticmethod | classmethod | _CACHED_FUNCTION):
        return ["wrapper", type(value), value.__wrapped__]
    if isinstance(value, property):
        return ["property", value.fget, value.fset, value.fdel]
    if isinstance(value, weakref.ref):
        return ["weak", value()]
    if isinstance(value, _LOCKS):
        return ["lock"]
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if type(value) in (np.ndarray, np.memmap):
        if value.dtype.hasobject:
            return ["array", value.dtype, value.shape, value.tolist()]
        return ["array", value.dtype, value.shape, _checksum(value.ravel().view(np.uint8))]
    if OmegaConf.is_config(value):
        return ["config", OmegaConf.to_container(value, resolve=True)]
    if type(value).__module__.startswith(("ocl_data.transforms.", "ocl_data.preprocessing.")):
        return ["step", type(value), _step_settings(value)]
    return _pickled_state(value)


def _tensor(value: torch.Tensor) -> list[Any]:
    """The device does not count, so that another machine can refresh a column."""
    plain = value.detach().cpu()
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    data = plain.resolve_conj().resolve_neg().flatten().clone().view(torch.uint8).numpy()
    described = str(value.dtype), str(value.layout), tuple(value.shape)
    return ["tensor", type(value), described, _sorted(vars(value)), _checksum(data)]


def _step_settings(step: Any) -> tuple[tuple[str, Any], ...]:
    """The attributes of one of our own steps, less those that an upgrade may add or change.

    These are arguments left at their default and, if every argument is kept as a public attribute,
    the private attributes, which are then computed from those.
    """
    attributes = dict(vars(step))
    defaults = {
        name.replace("batch_transform", "is_batch_transform"): parameter.default
        for name, parameter in inspect.signature(type(step)).parameters.items()
    }
    if defaults.keys() <= attributes.keys() and not isinstance(step, torch.nn.Module):
        attributes = {name: value for name, value in attributes.items() if name[0] != "_"}
    for name in defaults.keys() & attributes.keys():
        value, default = attributes[name], defaults[name]
        if type(value) is type(default) and identity_of(value) == identity_of(default):
            del attributes[name]
    return _sorted(attributes)


def _pickled_state(value: Any) -> list[Any]:
    """What pickle would save, which covers slots, C types and a class's own `__getstate__`."""
    reduce = copyreg.dispatch_table.get(type(value))
    saved = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(saved, str):
        pickle.dumps(value)  # Raises unless this name leads to this very object.
        module = getattr(value, "__module__", None)
        if origin_of(module) is Origin.USER and is_importable(type(value)):
            return ["global", saved, type(value), _sorted(getattr(value, "__dict__", {}))]
        return ["global", saved, module]
    make, arguments, state, items, entries = (*saved, None, None, None)[:5]
    if type(state) is dict and all(isinstance(name, str) for name in state):
        state = _sorted(_without_hook_ids(state) if isinstance(value, torch.nn.Module) else state)
    return ["object", type(value), make, arguments, state, tuple(items or ()), tuple(entries or ())]


def _without_hook_ids(state: dict[str, Any]) -> dict[str, Any]:
    """torch numbers the hooks of all modules in a process. Only their order matters."""
    hooks = {name: state[name] for name in vars(torch.nn.Module()) if "_hooks" in name}
    order = sorted({key for entries in hooks.values() for key in entries})
    return state | {
        name: tuple((order.index(key), hook) for key, hook in entries.items())
        for name, entries in hooks.items()
    }


def _class(kind: type) -> list[Any]:
    """Of the `__special__` attributes only methods count. The others are Python's own data."""
    attributes = {
        name: value
        for name, value in vars(kind).items()
        if name != "_abc_impl"
        and (name[:2] != "__" or callable(value) or isinstance(value, classmethod | property))
    }
    return ["class", kind.__name__, type(kind), kind.__bases__, _sorted(attributes)]


def _code(code: types.CodeType) -> list[Any]:
    """The bytecode, as the source file may have been edited. File and line do not count."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR)
    handlers = getattr(code, "co_exceptiontable", b"")
    return ["code", code.co_code, code.co_consts, counts, names, flags, handlers]


def _function(function: types.FunctionType) -> list[Any]:
    module, uses = function.__globals__.get("__name__"), Uses(function.__code__)
    wrapped = vars(function).get("__wrapped__")
    if wrapped is not None and _is_ours(module):  # Such as a Transform's `__call__`.
        return ["our wrapper", wrapped]
    variables = dict(closure(function))
    parts = ["function", function.__code__, function.__defaults__, function.__kwdefaults__]
    if origin_of(module) is Origin.USER:
        if lookup := uses.lookup_by_name():
            raise UnknownIdentityError(f"{function.__qualname__} finds code through `{lookup}`")
        used = uses.globals & function.__globals__.keys()
        variables |= {f"global {name}": function.__globals__[name] for name in used}
        variables |= {f"import {n}": found for n, found in enumerate(_imports(function, uses))}
    else:
        parts.append(_library_name(sys.modules[str(module)]))
    for name, value in variables.items():
        if type(value) in (list, set, deque) and name.rpartition(" ")[2] not in uses.read:
            variables[name] = None  # It is only added to, as a log of calls is.
        elif name.rpartition(" ")[2] not in uses.passed:
            variables[name] = _used_part(value, uses.names, ())
    return [*parts, _sorted(variables), _sorted(vars(function))]


def _imports(function: types.FunctionType, uses: Uses) -> Iterator[types.ModuleType]:
    """The user's own modules among those that a function imports when it is called."""
    for name, taken, level in uses.imports:
        package = name.partition(".")[0]
        exists = level or package in sys.modules or importlib.util.find_spec(package)
        if exists and (level or origin_of(name) is Origin.USER):
            yield builtins.__import__(name, function.__globals__, None, taken or (), level)


def _used_part(value: Any, names: set[str], outer: tuple[Any, ...]) -> Any:
    """The attributes that a function names, of a user's module or a namespace. Else `value`."""
    if type(value) in _NAMESPACES and not outer and names.isdisjoint(dir(type(value))):
        return _sorted({name: vars(value)[name] for name in names & vars(value).keys()})
    if not isinstance(value, types.ModuleType) or origin_of(value.__name__) is not Origin.USER:
        return value
    if value in outer:
        return value.__name__
    used = names & vars(value).keys()
    if not used or "getattr" in names:  # It is handed on, or looked into by a computed name.
        return value
    return _sorted({name: _used_part(vars(value)[name], names, (*outer, value)) for name in used})
