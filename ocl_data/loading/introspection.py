"""Where a piece of code comes from, and which names it uses."""

import dis
import enum
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_OUR_STACK = ("ocl_data", "numpy", "torch", "torchvision")
_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_")


class Origin(enum.Enum):
    PLATFORM = enum.auto()  # Python, this package, NumPy and PyTorch.
    INSTALLED = enum.auto()
    USER = enum.auto()


def origin_of(module: str | None) -> Origin:
    """Whose code the module of this name is. It is not imported to find that out."""
    package = (module or "").partition(".")[0]
    if package in _OUR_STACK:
        return Origin.PLATFORM
    if package in sys.modules:
        found = vars(sys.modules[package])
        file = found.get("__file__") or next(iter(found.get("__path__", ())), None)
    elif package and (spec := importlib.util.find_spec(package)):
        file = spec.origin if spec.has_location else None
    else:
        return Origin.USER
    if package == "__main__":
        return Origin.USER
    if file and {"site-packages", "dist-packages"} & set(Path(file).parts):
        return Origin.INSTALLED
    in_python = not file or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return Origin.PLATFORM if in_python and package in sys.stdlib_module_names else Origin.USER


def is_importable(value: Any) -> bool:
    """Whether a function's or a class's own name leads to it, and so to no other."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def source_file(module: ModuleType) -> bytes:
    """The text of a module. Empty if it is not written in Python."""
    file = vars(module).get("__file__") or ""
    return Path(file).read_bytes() if file.endswith(".py") else b""


def closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():  # Else it has not been assigned yet.
            yield name, cell.cell_contents


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


class Uses:
    """What a function's code mentions, with that of the functions and classes inside it.

    Attributes:
        names: Globals and attributes.
        globals: The globals that it loads.
        read: The globals and closure variables that it does more with than call `append` or `add`.
        passed: Those that it does more with than look up an attribute.
        imports: The modules that it imports while it runs, each with the names taken from it.
    """

    def __init__(self, code: CodeType) -> None:
        self.names, self.globals = set[str](), set[str]()
        self.read, self.passed = set[str](), set[str]()
        self.imports: list[tuple[str, tuple[str, ...] | None, int]] = []
        for part in nested(code):
            self.names.update(part.co_names)
            steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
            for number, step in enumerate(steps):
                if step.opname == "IMPORT_NAME":
                    level, taken = steps[number - 2].argval, steps[number - 1].argval
                    self.imports.append((step.argval, taken, level))
                elif step.opname.startswith(_READS):
                    if "DEREF" not in step.opname:
                        self.globals.add(step.argval)
                    after = steps[number + 1]
                    is_attribute = after.opname in ("LOAD_ATTR", "LOAD_METHOD")
                    if not is_attribute:
                        self.passed.add(step.argval)
                    if not (is_attribute and after.argval in ("append", "add")):
                        self.read.add(step.argval)

    def lookup_by_name(self) -> str:
        """What it uses to reach code by a name that is computed as it runs. Empty if nothing."""
        found = self.globals & {"globals", "eval", "exec"}  # As an attribute, `eval` is a model's.
        found |= self.names & {"__import__", "import_module", "resolve_name"}
        return "sys.modules" if {"sys", "modules"} <= self.names else min(found, default="")
