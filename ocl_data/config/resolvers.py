"""OCLF's OmegaConf resolvers."""

import ast
import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from ocl_data.config.mistakes import unloadable
from ocl_data.errors import ConfigError, require_choice


class Lambda:
    """A lambda from a config, which pickles as its source. It is code, as targets are."""

    def __init__(self, source: str) -> None:
        try:
            tree = ast.parse(str(source).strip(), mode="eval")
        except SyntaxError as error:
            raise ConfigError(f"{source!r} is not valid Python: {error.msg}.") from None
        if not isinstance(tree.body, ast.Lambda):
            raise ConfigError(f"{source!r} is not one lambda. Write it like 'lambda x: x + 1'.")
        self.source = source
        self.__wrapped__ = eval(compile(tree, "<config>", "eval"), {"os": os})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lambda, (self.source,)

    def __repr__(self) -> str:
        return self.source


def _interpolation_mode(name: str) -> Any:
    from torchvision.transforms import InterpolationMode

    require_choice("interpolation", name.upper(), InterpolationMode.__members__)
    return InterpolationMode[name.upper()]


def _slice(text: str, separator: str, index: int | str) -> str:
    parts = text.split(separator)
    if ":" not in str(index):
        return parts[int(index)]
    bounds = [int(bound) if bound.strip() else None for bound in str(index).split(":")]
    return separator.join(parts[slice(*bounds)])


def _read_yaml(path: str) -> Any:
    from hydra.utils import to_absolute_path

    try:
        return yaml.safe_load(Path(to_absolute_path(path)).read_bytes())
    except yaml.YAMLError as error:
        raise unloadable(path, error) from None


def _when_testing(testing: Any, otherwise: Any) -> Any:
    value = os.environ.get("RUNNING_TESTS", "no")
    if value.lower() in ("y", "yes", "t", "true", "on", "1"):
        return testing
    if value.lower() in ("n", "no", "f", "false", "off", "0"):
        return otherwise
    raise ConfigError(f"RUNNING_TESTS is {value!r}. Set it to true or false.")


def register_resolvers() -> None:
    """Register OCLF's resolvers. A name that is registered already is left as it is."""
    resolvers: dict[str, Any] = {
        "lambda_fn": lambda source: Lambda(source),
        "eval_lambda": lambda source, *values: Lambda(source)(*values),
        "torchvision_interpolation_mode": _interpolation_mode,
        "slice": _slice,
        "read_yaml": _read_yaml,
        "when_testing": _when_testing,
    }
    for name, resolver in resolvers.items():
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_new_resolver(name, resolver)
