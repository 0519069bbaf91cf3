"""Says in plain words what is wrong with a user's YAML, `_target_` or module."""

import contextlib
import importlib
import inspect
import pkgutil
import re
import traceback
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

import msgspec
import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ocl_data.errors import ConfigError, suggest

# What PyYAML, OmegaConf and Hydra raise for a file that they cannot load.
UNLOADABLE = (yaml.YAMLError, OmegaConfBaseException, ValueError, OSError, RecursionError)

_FLAG = (bool | int | None, "true or false, without quotes")
NAMES = (str | list[str] | None, "a list of names")
_SIZE = (float | list[float] | None, "a number of pixels such as 128, or [height,width]")
_BY_NAME = {"image_size": _SIZE, "mask_size": _SIZE}
# By annotation: arguments whose wrong values would otherwise be taken, or fail only much later.
_EXPECTED: list[tuple[Any, tuple[Any, str]]] = [
    (bool, _FLAG),
    (bool | None, _FLAG),
    *((kind[str], NAMES) for kind in (Sequence, Collection)),
    *((kind[str] | None, NAMES) for kind in (Sequence, Collection)),
]


def unloadable(where: str, error: BaseException) -> ConfigError:
    """The error for one of `UNLOADABLE`."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        problem = ", ".join(filter(None, [error.context and error.context + start, error.problem]))
        fix = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Correct it."
        return ConfigError(f"{where} is not valid YAML at line {mark.line + 1}: {problem}. {fix}")
    if isinstance(error, UnicodeDecodeError):
        return ConfigError(f"{where} is not UTF-8, which Hydra needs. Save it as UTF-8.")
    if isinstance(error, RecursionError):
        return ConfigError(f"{where} includes itself, by its `defaults` or an alias. Remove that.")
    key = f", at {key}," if (key := getattr(error, "full_key", None)) else ""
    first = str(error).partition("\n")[0].rstrip(".")
    return ConfigError(f"{where}{key} cannot be loaded: {first}. Correct it.")


def import_problem(error: BaseException) -> str:
    """What went wrong in importing a user's module, and in which line of it."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"
    ]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
    return f"{place}{type(error).__name__}: {error}"


def require_type(where: str, value: Any, kind: Any, wanted: str) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise ConfigError(f"{where} must be {wanted}, but it is {value!r}.") from None


def _targets(node: Any) -> Iterator[tuple[DictConfig, str]]:
    """Each node that has a `_target_`, and that target. Inner ones come first."""
    if isinstance(node, DictConfig | ListConfig):
        for key in node if isinstance(node, DictConfig) else range(len(node)):
            if not (OmegaConf.is_interpolation(node, key) or OmegaConf.is_missing(node, key)):  # type: ignore[arg-type]
                yield from _targets(node[key])  # type: ignore[index]
    if isinstance(node, DictConfig) and isinstance(target := node.get("_target_"), str):
        yield node, target


def _place(node: DictConfig, key: str = "_target_") -> str:
    return node._get_full_key(key).removesuffix("._target_")


def how_to_merge(key: str) -> str:
    return f"To change one entry and keep the rest, write '{key}={{NAME:{{SETTING:VALUE}}}}'."


def _require_targets(node: DictConfig, name: str, what: str) -> None:
    """Refuse steps, or a step's functions, that an override has replaced by plain values."""
    place, held = _place(node, name), node[name]
    fix = how_to_merge(re.split(r"\.(?=\d)", place)[0])
    if isinstance(held, str | int | float) or (what == "function" and OmegaConf.is_list(held)):
        raise ConfigError(f"{place} must be a dict of {what}s, but it is {held!r}. {fix}")
    if not isinstance(held, DictConfig) or "_target_" in held:
        return
    for key in held:
        entry = held[key]
        if isinstance(entry, str | int | float | ListConfig):
            raise ConfigError(
                f"{place}.{key!s} must be a {what}, which is a dict with a `_target_`, but it is "
                f"{entry!r}. {fix} `null` removes a {what}."
            )
        if isinstance(entry, DictConfig) and "_target_" not in entry:
            others = [str(other) for other in held if other != key]
            raise ConfigError(
                f"{place}.{key!s} has no `_target_`. Give it one to make a new {what}, or use the "
                f"name of one that exists to change that.{suggest(str(key), others)}"
            )


def _takes_only_numbers(annotation: Any) -> bool:
    """Such as `int`, or `float | Sequence[float] | None`."""
    inner = [one for one in get_args(annotation) if one is not type(None)]
    return all(map(_takes_only_numbers, inner)) if inner else annotation in (int, float)


def _require_numbers(node: DictConfig, name: str) -> None:
    value = node[name]
    if any(isinstance(one, str) for one in (value if OmegaConf.is_list(value) else [value])):
        raise ConfigError(
            f"{_place(node, name)} must be a number, without quotes, but it is {value!r}."
        )


def check_arguments(config: DictConfig) -> None:
    """Refuse values of a wrong type for our own targets, such as the text "no" for a flag."""
    numbers = []
    for node, target in _targets(config):
        parameters: Any = {}
        if target.startswith("ocl_data."):
            with contextlib.suppress(ImportError, AttributeError, ValueError, TypeError):
                parameters = inspect.signature(pkgutil.resolve_name(target)).parameters
        for name in (name for name in parameters if name in node):
            if name.endswith("_transforms"):
                _require_targets(node, name, "step")
            elif name == "transforms" and target.endswith(".SimpleTransform"):
                _require_targets(node, name, "function")
            by_annotation = (e for kind, e in _EXPECTED if parameters[name].annotation == kind)
            if expected := _BY_NAME.get(name) or next(by_annotation, None):
                value = node[name]
                plain = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
                if isinstance(plain, str | int | float | list):  # Not what is yet to be built.
                    require_type(_place(node, name), plain, *expected)
            elif _takes_only_numbers(parameters[name].annotation):
                numbers.append((node, name))
    for node, name in numbers:  # Last, since they may only refer to a setting such as `image_size`.
        _require_numbers(node, name)


def explain_target(config: DictConfig) -> str | None:
    """A mistyped `_target_` or argument somewhere in a config, or a module that does not load."""
    for node, target in _targets(config):
        module, _, name = target.rpartition(".")
        try:
            home = importlib.import_module(module)
        except Exception as error:  # The user's module may raise anything.
            if not module or f"{module}.".startswith(f"{getattr(error, 'name', '')}."):
                continue  # There is no such module. It may be a class, or else Hydra says so.
            return f"{_place(node)}: cannot import {module} ({import_problem(error)})."
        if not hasattr(home, name):
            return f"{_place(node)}: {module} has no {name!r}.{suggest(name, dir(home))}"
        with contextlib.suppress(ValueError, TypeError):
            known = inspect.signature(getattr(home, name)).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
                unknown = [key for key in map(str, node) if key not in known and key[:1] != "_"]
                if unknown:
                    hint = suggest(unknown[0], known)
                    return f"{_place(node)}: {name} has no argument {unknown[0]!r}.{hint}"
    return None
