"""What `evaluate` returns."""

import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from ocl_data.errors import ConfigError, MissingFieldError, require_choice, require_count, suggest
from ocl_data.evaluation import figures, tables
from ocl_data.evaluation.panels import panels_of
from ocl_data.evaluation.runs import RunScores
from ocl_data.evaluation.tables import Cell, Score


class RankedKey(str):
    """A sample's key that also tells `Results.figure` by what it was chosen."""

    protocol: str
    score: str


def _over_runs(runs: Sequence[Mapping[str, float]]) -> dict[str, Score]:
    """The deviation is that of a sample: its variance is divided by the number of runs less one."""
    found = {}
    for name in runs[0]:
        values = [run[name] for run in runs]
        if len(values) == 1:
            found[name] = Score(values[0])
        elif any(map(math.isnan, values)):
            found[name] = Score(math.nan, math.nan)
        else:
            found[name] = Score(statistics.fmean(values), statistics.stdev(values))
    return found


def _means(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(run[name] for run in runs) for name in runs[0]}


def _require_comparable(name: str, first: RunScores, other: RunScores) -> None:
    if first.protocol != other.protocol:
        problem = "by different rules"
    elif alone := first.per_sample.keys() ^ other.per_sample.keys():
        problem = f"on different samples: only some have {min(alone)!r}"
    elif first.dataset != other.dataset and first.fingerprint != other.fingerprint:
        problem = f"on different data, {first.dataset} and {other.dataset}"
    else:
        return
    raise ConfigError(f"The runs of {name} were scored {problem}. Score them all alike.")


class Results:
    """Scores from 0 to 1 by protocol. Of several runs, they are the means.

    It can be pickled, and then keeps all but the model, which only `figure` needs.
    """

    def __init__(self, runs: Mapping[str, Sequence[RunScores]]) -> None:
        self._runs = {name: list(some) for name, some in runs.items()}
        for name, (first, *others) in self._runs.items():
            for other in others:
                _require_comparable(name, first, other)

    @classmethod
    def of_runs(cls, runs: Iterable["Results"]) -> "Results":
        """Joins results that have the same protocols and samples, such as those of three seeds."""
        parts = [one._runs for one in runs]
        if len({frozenset(part) for part in parts}) != 1:
            found = [list(part) for part in parts]
            raise ConfigError(f"Give runs with the same protocols. These have {found}.")
        return cls({name: [run for part in parts for run in part[name]] for name in parts[0]})

    @property
    def runs(self) -> list["Results"]:
        """Each run alone."""
        each = zip(*self._runs.values(), strict=True)
        return [Results({n: [run] for n, run in zip(self._runs, one, strict=True)}) for one in each]

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """Protocol to score to value."""
        return {name: _means([run.scores for run in runs]) for name, runs in self._runs.items()}

    @property
    def deviations(self) -> dict[str, dict[str, float]]:
        """Protocol to score to its standard deviation over the runs, with n - 1. NaN for one."""
        return {
            name: {
                score: math.nan if found.deviation is None else found.deviation
                for score, found in _over_runs([run.scores for run in runs]).items()
            }
            for name, runs in self._runs.items()
        }

    @cached_property
    def per_sample(self) -> dict[str, dict[str, dict[str, float]]]:
        """Protocol to key to score to value, which is NaN where the score skips the sample."""
        return {
            name: {key: _means([run.per_sample[key] for run in runs]) for key in runs[0].per_sample}
            for name, runs in self._runs.items()
        }

    @property
    def samples(self) -> dict[str, int]:
        """Protocol to the size of its split. `per_sample` lacks the samples that were left out."""
        return {name: runs[0].samples for name, runs in self._runs.items()}

    def _ranked(self, protocol: str, score: str, count: int, sign: int) -> list[str]:
        require_choice("protocol", protocol, self._runs)
        require_choice("score", score, self._runs[protocol][0].scores)
        require_count(count=count)
        values = ((sign * found[score], key) for key, found in self.per_sample[protocol].items())
        ranked = sorted(pair for pair in values if not math.isnan(pair[0]))
        keys = [RankedKey(key) for _, key in ranked[:count]]
        for key in keys:
            key.protocol, key.score = protocol, score
        return list(keys)

    def worst(self, protocol: str, score: str, count: int = 8) -> list[str]:
        """The keys with the lowest score, the lowest first. Skipped samples are left out."""
        return self._ranked(protocol, score, count, 1)

    def best(self, protocol: str, score: str, count: int = 8) -> list[str]:
        """The keys with the highest score, the highest first."""
        return self._ranked(protocol, score, count, -1)

    def table(
        self, format: str = "text", *, per_sample: bool = False, digits: int | None = None
    ) -> str:
        """The scores in per cent, with their deviations if there are several runs.

        Args:
            format: "text", "csv", "markdown" or "latex".
            per_sample: A row for each sample, and not for each protocol.
            digits: The decimals. By default two, and all in CSV.
        """
        scores = list(dict.fromkeys(n for runs in self._runs.values() for n in runs[0].scores))

        def cells(runs: Sequence[Mapping[str, float]]) -> list[Cell]:
            return list(map(_over_runs(runs).get, scores))

        header = ["key", *scores] if per_sample else [*scores, "samples", "dataset"]
        grid: list[list[Cell]] = [["protocol", *header]]
        for name, runs in self._runs.items():
            keys, size = runs[0].per_sample, runs[0].samples
            if per_sample:
                grid += ([name, k, *cells([run.per_sample[k] for run in runs])] for k in keys)
            else:
                samples = size if len(keys) == size else f"{len(keys)} of {size}"
                grid.append([name, *cells([run.scores for run in runs]), samples, runs[0].dataset])
        return tables.render(grid, format, digits)

    def _protocol_of(self, key: str, given: str | None) -> str:
        if given is not None:
            require_choice("protocol", given, self._runs)
        known = [given] if given else list(self._runs)
        found = [name for name in known if key in self._runs[name][0].per_sample]
        if len(found) > 1:
            raise ConfigError(f"{found} all have the sample {key!r}. Choose one with `protocol=`.")
        if not found:
            keys = self._runs[known[0]][0].per_sample
            hint = suggest(key, keys) or f" Its keys are like {min(keys)!r}."
            raise MissingFieldError(f"No sample of {', '.join(known)} has the key {key!r}.{hint}")
        return found[0]

    def figure(
        self,
        path: str | os.PathLike[str],
        samples: Iterable[str],
        *,
        protocol: str | None = None,
        score: str | None = None,
        columns: int = 8,
    ) -> None:
        """Draw samples with their truth and each run's slots, a slot in the colour of its object.

        The model runs again on their batches. One rank may call this alone.

        Args:
            path: A `.pdf`, `.png` or `.svg` file.
            samples: From `worst` or `best`, or any keys.
            protocol: Whose samples those keys are, if several protocols have them.
            score: The one in the captions. By default the one that chose them, else the first.
            columns: Images side by side, or frames of a video, which are spread over its length.
        """
        figures.check_path(path := Path(path))
        keys = [samples] if isinstance(samples, str) else list(samples)
        require_count(columns=columns)
        if not (keys and columns):
            raise ConfigError("A figure needs at least one sample and one column.")
        panels = []
        for key in keys:
            name = self._protocol_of(str(key), protocol or getattr(key, "protocol", None))
            known = self._runs[name][0].scores
            shown = score or getattr(key, "score", None) or next(iter(known))
            require_choice("score", shown, known)
            panels.append(panels_of(name, self._runs[name], str(key), shown, columns))
        figures.draw(path, panels, columns)

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__
