"""A transform's identity changes with all that can change its results, and with nothing else."""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib
import logging
import shutil
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from omegaconf import OmegaConf

from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.columns.identity import SCHEME, UnknownIdentityError, identity_of
from ocl_data.config.resolvers import Lambda
from tests.support.data import ROOT, python

log = logging.getLogger(__name__)


class Holder:
    def __init__(self, value):
        self._value = value


class Slotted:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    more: list = dataclasses.field(default_factory=list)


def run(source, **names):
    exec(source, names := {"__name__": "script", "T": T, "functools": functools, **names})
    return names["f"]


def nested(value, depth=3000):
    for _ in range(depth):
        value = Holder([value])
    return value


def cycle(k):
    first, second = Holder(None), Holder(k)
    first._value, second.back = {second, "a", "b"}, {first}
    return first


def network(weight=1.0, mean=0.0, hook=1, training=True):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
    torch.nn.init.constant_(model[0].weight, weight)
    model[1].running_mean += mean
    model[0].register_forward_hook(lambda module, given, made: made * hook)
    return model.train(training)


def module_with(k):
    module = types.ModuleType("settings")
    module.K, module.unused = k, (line for line in "cannot be identified")
    return module


BASE = "class B:\n  def g(self): return {}\nclass C(B):\n  def __call__(s): return s.g()\nf = C()"
CASES = {
    "private": Holder,
    "slot": Slotted,
    "dataclass": Frozen,
    "named tuple": collections.namedtuple("Pair", "k"),
    "enum": lambda k: enum.Enum("Mode", {"A": k}).A,
    "deep": nested,
    "cycle": cycle,
    "set": lambda k: {"a", "b", "c", ("d", frozenset({"e", "f", k}))},
    "dict order": lambda k: dict.fromkeys("ab" if k == 1 else "ba"),
    "nesting": lambda k: [[1], 2] if k == 1 else [[1, 2]],
    "type of a number": lambda k: (1, 1.0)[k - 1],
    "huge number": lambda k: 10**5000 + k,
    "array": lambda k: np.r_[np.zeros(5000), k, np.zeros(5000)][::-1],
    "array dtype": lambda k: np.zeros(2, ("i4", "f4")[k - 1]),
    "array shape": lambda k: np.zeros((k, 2 // k)),
    "array fields": lambda k: np.zeros(1, [(f"f{k}", "i4")]),
    "object array": lambda k: np.array([Holder(k)]),
    "masked array": lambda k: np.ma.array([1], mask=[k - 1]),
    "scalar": np.float32,
    "tensor": lambda k: torch.tensor(k, dtype=torch.bfloat16),
    "expanded tensor": lambda k: torch.tensor([k]).expand(3),
    "tensor dtype": lambda k: torch.zeros(2, dtype=(torch.int32, torch.float32)[k - 1]),
    "tensor shape": lambda k: torch.zeros(k, 0),
    "sparse tensor": lambda k: (k * torch.eye(2)).to_sparse(),
    "weight": lambda k: network(weight=k),
    "buffer": lambda k: network(mean=k),
    "hook": lambda k: network(hook=k),
    "eval mode": lambda k: network(training=k == 1),
    "bound method": lambda k: network(weight=k).forward,
    "generator": np.random.default_rng,
    "path": lambda k: Path(f"weights{k}.pt"),
    "config": lambda k: OmegaConf.create({"k": k, "own": {"j": "${k}"}}).own,
    "config lambda": lambda k: Lambda(f"lambda x: x * {k}"),
    "lock and logger": lambda k: Holder([threading.Lock(), log, k]),
    "partial": lambda k: functools.partial(np.round, decimals=k),
    "library function": lambda k: (np.sin, np.cos)[k - 1],
    "torch function": lambda k: (torch.sin, torch.cos)[k - 1],
    "torchvision": lambda k: torchvision.transforms.Compose([torchvision.transforms.Resize(k)]),
    "closure": lambda k: (lambda held: lambda: held)({"k": [k]}),
    "default": lambda k: lambda x=[k]: x,
    "keyword default": lambda k: lambda *, x=k: x,
    "decorated": lambda k: torch.no_grad()(lambda: k),
    "cached": lambda k: functools.cache(lambda: k),
    "inner lambda": lambda k: run(f"f = lambda xs: map(lambda x: x in {{'a', 'b', {k}}}, xs)"),
    "inner global": lambda k: run("f = lambda xs: [x * K['k'] for x in xs]", K={"k": k}),
    "global list": lambda k: run("def f():\n  K.append(0)\n  return K[0]", K=[k]),
    "global model": lambda k: run("f = lambda x: g(x)", g=run("f = lambda x: M(x)", M=network(k))),
    "module": lambda k: run("f = lambda: settings.K", settings=module_with(k)),
    "flag": lambda k: run("f = lambda: A.k", A=argparse.Namespace(k=k)),
    "flags handed on": lambda k: run("f = lambda: (A.j, g(A))", A=argparse.Namespace(j=0, k=k)),
    "flags as a dict": lambda k: run("f = lambda: A.__dict__", A=argparse.Namespace(k=k)),
    "flags of a module": lambda k: run(
        "f = lambda: g(settings.K)", settings=module_with(argparse.Namespace(k=k))
    ),
    "methods like lookups": lambda k: run("f = lambda: M.eval().modules()", M=network(k)),
    "function attribute": lambda k: run(f"def f(): return f.k\nf.k = {k}"),
    "base class": lambda k: run(BASE.format(k)),
    "class attribute": lambda k: run(f"class C:\n  k = {k}\nf = C()"),
    "property": lambda k: run(f"class f:\n  k = property(lambda s: {k})"),
    "cached property": lambda k: run(f"class f:\n  k = functools.cached_property(lambda s: {k})"),
    "static method": lambda k: run(f"class f:\n  k = staticmethod(lambda: {k})"),
    "own transform": lambda k: run(
        f"class C(T.Transform):\n  __call__ = lambda s, p: {k}\nf = C()"
    ),
    "our step": lambda k: T.SimpleTransform({"x": P.PrepareInstanceMasks(k)}, False),
    "our step's kind": lambda k: T.Map(dict, [], k == 1),
    "our audio step": lambda k: P.SpeedPerturb([k]),
    "our module": lambda k: P.Denormalize([k], [1]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_setting_counts_wherever_it_is_kept(case):
    make = CASES[case]
    assert identity_of(make(1)) == identity_of(make(1)) != identity_of(make(2))


@pytest.mark.slow
def test_another_process_with_another_hash_seed_and_a_changed_package_agrees(tmp_path):
    shutil.copytree(ROOT / "ocl_data", tmp_path / "ocl_data")
    for file, old, new in (
        ("transforms/base.py", "return _as_pipe(call(", "assert call; return _as_pipe(call("),
        ("transforms/functions.py", "self._asking", "self._renamed"),
        ("preprocessing/labels.py", "self._resize = ", "self._cache = {}; self._resize = "),
    ):
        text = (tmp_path / "ocl_data" / file).read_text()
        assert old in text
        (tmp_path / "ocl_data" / file).write_text(text.replace(old, new))
    program = f"from {__name__} import *\nfor make in CASES.values(): print(identity_of(make(1)))"
    environment = {"PYTHONHASHSEED": "7", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    result = python("-c", program, env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    theirs = dict(zip(CASES, result.stdout.split(), strict=True))
    assert theirs == {case: identity_of(make(1)) for case, make in CASES.items()}


def test_the_identity_of_our_own_steps_is_pinned():
    """If this fails, stored columns can no longer be refreshed: mend that, or raise `SCHEME`."""
    image = T.SimpleTransform({"image": P.PrepareImage(224, "bicubic", normalize=False)}, False)
    steps = image, T.Map(P.RenameFields({"a": "b"}), ["a"], False), P.DinoFeatures("b")
    assert SCHEME.startswith("3-")
    assert identity_of(steps) == f"{SCHEME}78cf006f057d38f60ba6adb416d1f25a"


def test_comments_places_and_logs_of_calls_do_not_count():
    source = "def f(x):\n  CALLS.append(x)\n  return x"
    moved = run(f"\n\n{source}  # As it is.", CALLS=[1, 2], __name__="other")
    assert identity_of(run(source, CALLS=[])) == identity_of(moved)


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_an_edit_to_another_module_counts(tmp_path, monkeypatch, folder):
    (tmp_path / folder).mkdir()
    monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sources = [
        "import edited\nf = lambda: edited.g()",
        "from edited import g\nf = lambda: g()",
        "from edited import C\nf = C()",
        *["def f():\n  from edited import g\n  return g()"] * (folder == "project"),
    ]

    def identities(k):
        text = f"def h(): return {k}\ndef g(): return h()\nclass C:\n  def m(s): return h()"
        (tmp_path / folder / "edited.py").write_text(text)
        importlib.invalidate_caches()
        found = [identity_of(run(source)) for source in sources]
        del sys.modules["edited"]
        return found

    assert identities(1) == identities(1) and not set(identities(1)) & set(identities(2))


def test_what_cannot_be_read_has_no_identity():
    with open(__file__) as file:
        for value in (file, (n for n in "ab"), np.frompyfunc(abs, 1, 1), torch.ones(1).to("meta")):
            with pytest.raises(UnknownIdentityError, match=type(value).__name__):
                identity_of(nested(value, 20))


@pytest.mark.parametrize(
    "lookup", ["globals", "eval", "exec", "__import__", "import_module", "sys.modules"]
)
def test_code_that_is_found_by_name_has_no_identity(lookup):
    with pytest.raises(UnknownIdentityError, match=f"g finds code through `{lookup}`"):
        identity_of(run(f"def g(): return {lookup}\nf = lambda: g()"))
