"""`evaluate`: a model under several protocols."""

import contextlib
import itertools
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ocl_data.errors import ConfigError, EvaluationError
from ocl_data.evaluation.entries import entries_of
from ocl_data.evaluation.results import Results
from ocl_data.evaluation.runs import Predictor, RunScores, score_run
from ocl_data.evaluation.splits import BatchNumber, open_all
from ocl_data.loading import ranks
from ocl_data.metrics.masks import as_tensor
from ocl_data.plan.seeds import derive_seed
from ocl_data.types import Sample

log = logging.getLogger(__name__)
SlotModel = Callable[[Sample], Any]


def _devices(module: nn.Module) -> list[torch.device]:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return list(dict.fromkeys(tensor.device for tensor in tensors))


@contextlib.contextmanager
def _evaluating(module: nn.Module, device: torch.device | None = None) -> Iterator[None]:
    """In eval mode on the device, and afterwards as before. One that spans devices stays there."""
    modes, devices = [(part, part.training) for part in module.modules()], _devices(module)
    moves = device is not None and len(devices) == 1 and devices != [device]
    try:
        module.eval()
        if moves:
            module.to(device)
        yield
    finally:
        if moves:
            module.to(devices[0])
        for part, was_training in modes:  # Parents come first, and `train` sets their children too.
            if part.training != was_training:
                part.train(was_training)


def _evaluating_those_called(stack: contextlib.ExitStack) -> RemovableHandle:
    """While it is entered, a module that this thread calls joins `stack`, in eval mode."""
    thread = threading.get_ident()

    def on_call(module: nn.Module, _: Any) -> None:
        if module.training and threading.get_ident() == thread:
            stack.enter_context(_evaluating(module))

    return register_module_forward_pre_hook(on_call)


class ModelPredictor(Predictor):
    """Seeds torch for each batch, so that a figure shows the random slots that were scored."""

    def __init__(self, model: SlotModel, device: torch.device | str | None, seed: int) -> None:
        if isinstance(model, DistributedDataParallel):  # It would wait for the other ranks.
            model = model.module
        if not callable(model):
            raise ConfigError(f"`model` must map a batch to slot masks, but it is {model!r}.")
        owner = getattr(model, "__self__", model)
        self._model, self._seed = model, seed
        self._module = owner if isinstance(owner, nn.Module) else None
        # A plain function's first call shows its modules, which this stack then puts back.
        self._finding: contextlib.ExitStack | None = None
        if device is None:
            device = next(iter([] if self._module is None else _devices(self._module)), "cpu")
        try:
            self.device = torch.empty(0, device=device).device  # With its index, as in cuda:0.
        except (RuntimeError, AssertionError) as error:
            raise ConfigError(f"The device {device!r} cannot be used: {error}") from error

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        gpus = [self.device] if self.device.type == "cuda" else []
        with contextlib.ExitStack() as stack:
            if self._module is not None:
                stack.enter_context(_evaluating(self._module, self.device))
            else:
                self._finding = stack
            with torch.no_grad(), torch.random.fork_rng(gpus):
                yield

    def slots(self, batch: Sample, number: BatchNumber) -> Tensor:
        seed = derive_seed(self._seed, *number)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        stack, self._finding = self._finding, None
        with contextlib.nullcontext() if stack is None else _evaluating_those_called(stack):
            slots = self._model(dict(batch))
        if not isinstance(slots, Tensor | np.ndarray):
            raise ConfigError(
                f"The model returned {type(slots).__name__}. It must return its soft slot masks "
                "alone, as a tensor B,K,h,w, or B,T,K,h,w for video. Give `evaluate` a method of "
                "the model that does."
            )
        return as_tensor(slots)


def _failure(results: Results, errors: Mapping[str, Exception]) -> EvaluationError:
    lines = (
        f"{name} failed with {type(error).__name__}: {error}" for name, error in errors.items()
    )
    failure = EvaluationError(
        "\n".join([*lines, "The others finished, and are in this error's `results`:"])
        + f"\n{results.table()}"
    )
    failure.results, failure.errors = results, errors
    return failure


def evaluate(
    model: SlotModel | Sequence[SlotModel],
    protocols: Any,
    overrides: Sequence[str] = (),
    device: torch.device | str | None = None,
    split: str = "val",
) -> Results:
    """Score a model under each protocol. With a process group, call it on every rank.

    Args:
        model: Maps a batch to soft slot masks B,K,h,w, or B,T,K,h,w for video. It runs without
            gradients. An `nn.Module`, or the one whose method it is, is in eval mode and on
            `device` meanwhile. The modules that a function calls are only put in eval mode. A list
            of models are runs, of which the results have the mean.
        protocols: A list of entries, or a dict of them by names of your own. An entry is a
            protocol's name, which brings its dataset; a list of overrides with the protocol as
            `recipe=`; or a dict of `overrides`, a `protocol` and a `split`.
        overrides: For every entry, such as "dataset.eval_batch_size=8".
        device: Where batches go. By default the module's device, or else the CPU.
        split: "val", "test", or a named set such as "val/mine".

    Raises:
        NotFoundError: Before anything runs, with every missing dataset and its convert command.
        EvaluationError: If some protocols failed, once the others have finished. It has their
            `results`. If all failed, the first one's own error is raised.
    """
    models = list(model) if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if not models:
        raise ConfigError("`model` is an empty list. Give a model, or one for each run.")
    seed = ranks.gather(int(torch.randint(1 << 62, (), device="cpu")))[0]
    predictors = [ModelPredictor(one, device, derive_seed(seed, n)) for n, one in enumerate(models)]
    splits = open_all(entries_of(protocols, overrides, split))
    finished: dict[str, list[RunScores]] = {}
    errors: dict[str, Exception] = {}
    for one in splits:
        name = one.entry.name
        try:
            finished[name] = [
                score_run(predictor, one, f"{name}, run {n}" if len(models) > 1 else name)
                for n, predictor in enumerate(predictors, 1)
            ]
        except Exception as error:
            errors[name] = error
            if one is not splits[-1]:
                log.error("%s failed with %r. The other protocols go on.", name, error)
                traceback.clear_frames(error.__traceback__)  # They may hold all of a GPU's memory.
        except KeyboardInterrupt:
            if finished:
                log.warning("Stopped. These had finished:\n%s", Results(finished).table())
            raise
    if not errors:
        return Results(finished)
    first = next(iter(errors.values()))
    if not finished:
        raise first
    raise _failure(Results(finished), errors) from first
