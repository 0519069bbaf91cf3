"""Tells whether a function's result follows from its arguments alone, and names it if so.

Only what is known to be harmless passes: plain data, arrays, listed library functions, and Python
code that changes nothing and reaches nothing else. A file, the environment, the clock or a
generator can only be reached through something that is not listed. The digest of a column's
transform, in `columns.identity`, is lenient instead, since it has to cover whole models.
"""

import builtins
import dataclasses
import dis
import functools
import math
import operator
import re
import types
from typing import Any, cast

import numpy as np
import xxhash
from omegaconf import OmegaConf

from ocl_data.loading.introspection import closure, nested

_LIBRARY = {
    builtins: "abs all any bool bytes dict divmod enumerate filter float frozenset int isinstance "
    "len list map max min ord pow range reversed round set slice sorted str sum tuple zip "
    "AssertionError IndexError KeyError TypeError ValueError",
    math: " ".join(name for name in dir(math) if callable(getattr(math, name)) and name[0] != "_"),
    operator: "contains eq ge getitem gt le lt ne not_ truth",
    re: "findall fullmatch match search split",
    np: "abs all allclose any argmax argmin array array_equal asarray bincount bool_ ceil "
    "count_nonzero diff float32 float64 floor int32 int64 isclose isfinite isin isinf isnan log "
    "logical_and logical_not logical_or max maximum mean median min minimum ndarray ndim prod "
    "ravel shape size sqrt std sum uint8 unique where",
}
_LISTED = {
    id(getattr(module, name)): f"{module.__name__}.{name}"
    for module, listed in _LIBRARY.items()
    for name in listed.split()
}
_HARMLESS_ATTRIBUTES = (
    "T all any argmax argmin astype copy count decode difference dtype encode endswith find "
    "findall flatten fromkeys fullmatch get group groups index intersection isalpha isdigit "
    "isdisjoint issubset issuperset item items join keys lower lstrip match max mean min ndim "
    "nonzero prod ravel removeprefix removesuffix replace reshape round rpartition rsplit rstrip "
    "search shape size split squeeze start startswith std step stop strip sum tolist union upper "
    "values"
)
# Any other attribute of these may change its object, write a file, or lead to unchecked objects.
_BUILT_IN = (
    *(type, list, dict, set, bytearray, memoryview, str, np.ndarray, np.generic, np.ufunc),
    *(types.GeneratorType, functools.partial, BaseException),
)
_DOUBTFUL = {name for kind in _BUILT_IN for name in dir(kind)} - {*_HARMLESS_ATTRIBUTES.split()}
_CHANGES = re.compile(
    r"(STORE|DELETE)_(GLOBAL|NAME|ATTR|SUBSCR|SLICE)|(IMPORT|INPLACE)_.*|MATCH_CLASS|LOAD_NAME"
    r"|LOAD_(BUILD_CLASS|SUPER_ATTR)"
)
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_NEVER_CALLED = ("__init__", "__post_init__", "__init_subclass__", "__setattr__", "__delattr__")
_STORAGE = ("__dict__", "__weakref__")
_LOOKED_UP_BY_LIBRARIES = ("keys", *_LIBRARY[np].split())  # `np.size(x)` reads `x.size`.
_OF_DATACLASSES = ("__repr__", "__eq__", "__hash__", "__replace__")


class _DoubtError(Exception):
    pass


def pure_identity(function: object) -> str | None:
    """A digest of a function with all that it depends on. None unless it is certainly pure."""
    try:
        return _Walk().digest(function)
    except Exception:  # Also a user's `__repr__` that fails, or data that is nested too deep.
        return None


class _Walk:
    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        self._seen: dict[int, tuple[int, object]] = {}  # The object is held to keep its id taken.
        self._attributes = set(_LOOKED_UP_BY_LIBRARIES)  # Those that any code so far looks up.
        self._unread: list[dict[str, Any]] = []  # The other attributes of objects and classes.

    def digest(self, root: object) -> str:
        self._add(root)
        while due := [
            (number, name)
            for number, unread in enumerate(self._unread)
            for name in sorted(self._attributes & unread.keys())
        ]:
            for number, name in due:
                self._add(number, name, self._unread[number].pop(name))
        return self._hash.hexdigest()

    def _add(self, *values: Any) -> None:
        for value in values:
            if type(value) in _ATOMS:
                self._hash.update(f"{value!a},".encode())
            elif id(value) in _LISTED:
                self._hash.update(f"<{_LISTED[id(value)]}>".encode())
            elif id(value) in self._seen:
                self._hash.update(f"<{self._seen[id(value)][0]}>".encode())
            else:
                if type(value) is not tuple:
                    self._seen[id(value)] = len(self._seen), value
                parts = self._parts(value)
                self._hash.update(f"<{type(value).__name__} {len(parts)}>".encode())
                self._add(*parts)

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (tuple, list):
            return list(value)
        if kind is dict:
            return list(value.items())
        if kind in (set, frozenset):  # Their own order depends on the hash seed.
            return sorted(value, key=repr)
        if kind is np.ndarray or (isinstance(value, np.generic) and kind.__module__ == "numpy"):
            if value.dtype.hasobject:
                raise _DoubtError
            return [repr(value.dtype), value.shape, xxhash.xxh3_128_digest(value.tobytes())]
        if kind is re.Pattern:
            return [value.pattern, value.flags]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords, vars(value)]
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind is staticmethod:
            return [value.__func__]
        if kind is property:
            return [value.fget]
        if kind is types.FunctionType:
            return self._function(value)
        if OmegaConf.is_config(value):
            return [OmegaConf.to_container(value, resolve=True)]
        return self._instance(value)

    def _instance(self, value: Any) -> list[Any]:
        """Its special methods. Other attributes count once some code looks their name up."""
        if isinstance(value, type) or hasattr(type(value), "__get__"):
            raise _DoubtError
        classes = [kind for kind in type(value).__mro__[:-1] if kind is not types.SimpleNamespace]
        special = [
            (name, method)
            for kind in classes
            for name, method in vars(kind).items()
            if name[:2] == "__" and name not in _NEVER_CALLED
            if callable(method) or (hasattr(method, "__get__") and name not in _STORAGE)
            if not (name in _OF_DATACLASSES and _is_generated(kind, method))
        ]
        # A class with a `__new__` of its own may be written in C, with state that cannot be seen.
        if not hasattr(value, "__dict__") or any("__new__" in vars(kind) for kind in classes):
            raise _DoubtError
        self._unread += (dict(vars(holder)) for holder in (value, *classes))
        fields = _shown_fields(value)
        self._attributes.update(name for name, *_ in fields)
        return [len(classes), *special, *fields]

    def _function(self, function: types.FunctionType) -> list[Any]:
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__, vars(function)]
        cells = dict(closure(function))
        if any(name in cells for code in nested(function.__code__) for name in code.co_cellvars):
            raise _DoubtError  # Two variables have one name.
        known = cast(Any, function).__builtins__ | function.__globals__
        for code in nested(function.__code__):
            parts += _described(code)
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            while steps:
                step = steps.pop(0)
                if _has_effect(step, cells):
                    raise _DoubtError
                if step.opname in _ATTRIBUTE:
                    self._attributes.add(step.argval)
                elif step.opname == "LOAD_GLOBAL":
                    parts.append(_looked_up(known, step.argval, steps))
                elif step.opname == "LOAD_DEREF" and step.argval in cells:
                    parts.append(_looked_up(cells, step.argval, steps))
        return parts


def _shown_fields(value: Any) -> list[tuple[Any, ...]]:
    """The attributes that `==`, hashing and `str` read although no visible code names them."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = vars(value) if isinstance(value, types.SimpleNamespace) else ()
    return [*((f.name, f.repr, f.compare, f.hash) for f in fields), *((name,) for name in names)]


def _is_generated(kind: type, method: Any) -> bool:
    code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
    made = code is not None and (code.co_filename == "<string>" or code.co_name == "_replace")
    return made and dataclasses.is_dataclass(kind)


def _described(code: types.CodeType) -> list[Any]:
    constants = tuple(None if isinstance(c, types.CodeType) else c for c in code.co_consts)
    if any(type(constant) is tuple and "out" in constant for constant in constants):
        raise _DoubtError  # As a keyword, it has NumPy write into an array.
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return [code.co_code, getattr(code, "co_exceptiontable", b""), constants, counts, names]


def _has_effect(step: dis.Instruction, cells: dict[str, Any]) -> bool:
    if step.opname in _ATTRIBUTE:
        return step.argval in _DOUBTFUL or step.argval.startswith("__")
    if step.opname in ("STORE_DEREF", "DELETE_DEREF"):
        return step.argval in cells
    in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return in_place or bool(_CHANGES.fullmatch(step.opname))


def _looked_up(variables: dict[str, Any], name: str, steps: list[dis.Instruction]) -> Any:
    """A variable or, of a module, the attribute that the next steps take. It removes those."""
    if name not in variables:
        raise _DoubtError
    if not isinstance(value := variables[name], types.ModuleType):
        return value
    if steps[0].opname not in _ATTRIBUTE or steps[0].is_jump_target:
        raise _DoubtError
    return _looked_up(vars(value), steps.pop(0).argval, steps)
