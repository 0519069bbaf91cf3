"""What `ocl-data score` reports: saved predictions under each protocol that fits a split."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ocl_data.config.compose import recipes_for
from ocl_data.errors import ConfigError, DataError, MissingFieldError, TransformError, require_known
from ocl_data.evaluation.entries import chosen, entry_of
from ocl_data.evaluation.predictions import Predictions
from ocl_data.evaluation.results import Results
from ocl_data.evaluation.runs import Predictor, RunScores, keys_of, on_one_thread, score_run
from ocl_data.evaluation.splits import BatchNumber, ScoredSplit
from ocl_data.metrics import PROTOCOLS
from ocl_data.types import Sample


class SavedPredictor(Predictor):
    """For batches of one, so that predictions may differ in their numbers of slots and frames."""

    def __init__(self, path: Path, partial: bool) -> None:
        self.saved, self._partial = Predictions(path), partial

    def ready(self) -> AbstractContextManager[None]:
        return on_one_thread()

    def slots(self, batch: Sample, number: BatchNumber) -> Tensor | None:
        [key], saved = keys_of(batch), self.saved
        # A frame that is a sample of its own has its number too, and masks under its own key.
        frames = batch["frame_index"][0] if saved.of_videos and "frame_index" in batch else None
        if (slots := saved.of(key, frames)) is not None:
            return slots[None]
        if self._partial:
            return None
        raise DataError(
            f"{saved.path} has no masks for the sample {key!r}. Its keys are like "
            f"{min(saved.keys)!r}. Add it, or score only those it has with --partial."
        )

    def explained(self, refusal: ConfigError, batch: Sample, name: str) -> Exception:
        return DataError(f"{keys_of(batch)[0]!r} in {self.saved.path}, for {name}: {refusal}")


class SavedScores(NamedTuple):
    results: Results
    unfit: dict[str, str]  # The reason for each protocol that was left out.
    unused: list[str]  # The keys of predictions that are of no scored sample.


def _run(predictor: SavedPredictor, split: ScoredSplit) -> RunScores:
    saved = predictor.saved
    run = score_run(predictor, split, f"{split.entry.name}, {saved.path}")
    if not run.per_sample:
        raise DataError(
            f"No key of {saved.path}, such as {min(saved.keys)!r}, is that of a sample in this "
            "split. Check the dataset and --split."
        )
    return run


def score(
    paths: Sequence[Path], overrides: Sequence[str], split: str, only: Sequence[str], partial: bool
) -> SavedScores:
    """Each path holds one run."""
    require_known("--protocol", only, PROTOCOLS)
    if chosen("recipe", overrides):
        raise ConfigError("Each protocol brings its recipe. Choose one with --protocol instead.")
    if not (only or chosen("dataset", overrides)):
        raise ConfigError("Name the dataset, as in dataset=coco, or a --protocol, which has one.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ConfigError("A run is named twice, which would lower the deviation. Name each once.")
    predictors = [SavedPredictor(path, partial) for path in paths]
    of_videos, found, unfit = predictors[0].saved.of_videos, {}, {}
    # A dataset that has protocols of its own is not scored by others that happen to run on it.
    own = PROTOCOLS.keys() & recipes_for(chosen("dataset", overrides) or "")
    for name in only or [name for name, one in PROTOCOLS.items() if one.video == of_videos]:
        if own and not only and name not in own:
            unfit[name] = "It is not among the recipes of this dataset."
            continue
        try:
            opened = ScoredSplit(entry_of(name, [*overrides, "dataset.eval_batch_size=1"], split))
            found[name] = [_run(predictor, opened) for predictor in predictors]
        except (MissingFieldError, ConfigError, DataError, TransformError) as error:
            # Those of the dataset do fit it, so bad data or bad masks are no reason to go on.
            if only or (own and isinstance(error, DataError | TransformError)):
                raise
            unfit[name] = str(error)
    if not found:
        reasons = {reason: name for name, reason in reversed(unfit.items())}
        listed = "".join(f"\n  {name}: {reason}" for reason, name in reversed(reasons.items()))
        kind = "videos, T,K,h,w" if of_videos else "images, K,h,w"
        raise ConfigError(
            "No protocol fits these predictions and this split. By their number of axes, they are "
            f"of {kind}.{listed}"
        )
    unused = {key for one in predictors for key in one.saved.keys - one.saved.used}
    return SavedScores(Results(found), unfit, sorted(unused))
