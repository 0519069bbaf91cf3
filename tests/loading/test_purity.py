"""Which predicates count as pure, and what their identity covers."""

import dataclasses
import datetime
import functools
import math
import os
import random
import re
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from ocl_data import preprocessing as P
from ocl_data.loading.purity import pure_identity
from tests.support.data import python

SEEN, CALLS, RNG, TABLE, FILE = set(), [], np.random.default_rng(0), np.zeros(3), Path("kept.txt")


@dataclasses.dataclass(frozen=True)
class Below:
    limit: int

    def __call__(self, value):
        return value < self.doubled

    @property
    def doubled(self):
        return 2 * self.limit


@dataclasses.dataclass(frozen=True)
class Limit:
    value: int


class Counting:
    calls = 0

    def __call__(self, value):
        self.calls = self.calls + 1
        return self.calls % 2


def counter():
    calls = 0

    def count(value):
        nonlocal calls
        calls = calls + 1
        return calls % 2

    return count


def imports(value):
    import os

    return os.getpid()


def extends(value):
    alias = CALLS
    alias += [value]
    return len(alias) % 2


IMPURE = [
    lambda v: v in FILE.read_text(),
    lambda v: open(v).read(),  # noqa: SIM115
    lambda v: os.path.exists(v),
    lambda v: np.load(v),
    lambda v: v in os.environ,
    lambda v: os.getenv("LIMIT"),
    lambda v: v < time.time(),
    lambda v: v < datetime.date.today().day,
    lambda v: random.random() < v,
    lambda v: random.choice(v),
    lambda v: np.random.rand() < v,
    lambda v: RNG.random() < v,
    lambda v: torch.rand(1) < v,
    lambda v: hash(v) % 2,
    lambda v: v not in SEEN and not SEEN.add(v),
    lambda v: CALLS.pop(),
    lambda v: np.maximum(TABLE, v, out=TABLE).any(),
    lambda v: getattr(os, v)(),
    lambda v: eval(v),
    lambda v: v.__class__,
    lambda v, module=time: module.time(),
    lambda v, source=iter(range(9)): list(source),  # noqa: B008
    lambda v: [time.time() for _ in v],
    lambda v: imports(v),
    functools.cache(lambda v: v),
    type("Own", (), {"__call__": functools.partialmethod(lambda self, n, v: v < n, 3)})(),
    Counting(),
    counter(),
    extends,
]


@pytest.mark.parametrize("function", IMPURE)
def test_what_may_depend_on_more_than_its_arguments_has_no_identity(function):
    assert pure_identity(function) is None


def defined(source, **variables):
    exec(source, variables)
    return variables["f"]


def module_with(limit):
    module = types.ModuleType("settings")
    module.limit = limit
    return module


PURE = [
    lambda n: lambda v: v < n,
    lambda n: lambda v, limit=n: v < limit,
    lambda n: lambda v, *, limit=n: v < limit,
    lambda n: defined(f"f = lambda v: v < {n}"),
    lambda n: defined(f"f = lambda v: any(x < {n} for x in v)"),
    lambda n: defined("f = lambda v: v < LIMIT", LIMIT=n),
    lambda n: defined("f = lambda v: g(v)\ng = lambda v: f(v) < LIMIT", LIMIT=n),
    lambda n: defined("f = lambda v: v < s.limit", s=module_with(n)),
    lambda n: defined("f = lambda v: v < s.limit", s=types.SimpleNamespace(limit=n)),
    lambda n: defined("f = lambda v: v in s['a']", s={"a": {"x", "y", str(n)}}),
    lambda n: defined("f = lambda v: np.isin(v, a).any()", np=np, a=np.array([0] * 5000 + [n])),
    lambda n: defined("f = lambda v: g(v)", g=[math.floor, math.ceil][n]),
    lambda n: defined("f = lambda v: p.match(v)", p=re.compile(f"a{n}")),
    lambda n: defined("f = lambda v: str(x) == v", x=[1, 1.0][n]),
    lambda n: functools.partial(lambda limit, v: v < limit, n),
    lambda n: type("Own", (), {"limit": n, "__call__": lambda self, v: v < self.limit})(),
    lambda n: defined("f = lambda v: v < (a == b)", a=Limit(n), b=Limit(0)),
    lambda n: defined("f = lambda v: v < (a in known)", a=Limit(n), known={Limit(0)}),
    lambda n: defined("f = lambda v: v in str(a)", a=Limit(n)),
    lambda n: defined("f = lambda v: v in f'{s}'", s=types.SimpleNamespace(limit=n)),
    lambda n: defined("f = lambda v: v < np.size(a)", np=np, a=type("Own", (), {"size": n})()),
    lambda n: Below(n).__call__,
    Below,
    P.HasAtMostObjects,
    P.KeyInRange,
]


@pytest.mark.parametrize("make", PURE)
def test_the_identity_changes_with_all_that_a_function_depends_on(make):
    first, again, other = (pure_identity(make(n)) for n in (0, 0, 1))
    assert None not in (first, other)
    assert first == again != other


@pytest.mark.slow
def test_the_identity_is_the_same_in_every_process():
    code = "from tests.loading.test_purity import *; print([pure_identity(m(0)) for m in PURE])"
    assert python("-c", code).stdout.strip() == str([pure_identity(make(0)) for make in PURE])
