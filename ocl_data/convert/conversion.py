"""One `ocl-data convert`: choose splits, fetch what is missing, and run the sources' jobs."""

import contextlib
import dataclasses
import json
import logging
import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import xxhash

from ocl_data.convert import notes, registry, replacing
from ocl_data.convert.executors import Executor
from ocl_data.convert.output import Output
from ocl_data.convert.raw import FETCH_ERRORS, Download, Raw
from ocl_data.convert.runner import Job, Writing, run_jobs
from ocl_data.convert.source import Source, choose
from ocl_data.errors import ConfigError, NotFoundError, require_known
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.read.catalog import open_index
from ocl_data.shards.read.locations import Finder
from ocl_data.shards.write.kinds import check_kinds, declare_kinds
from ocl_data.storage import Store, urls

log = logging.getLogger(__name__)


def default_prefix() -> str:
    return os.environ.get("DATASET_PREFIX") or "outputs"


def converted_splits(source: Source, prefix: str) -> list[str]:
    found = []
    for split in source.splits:
        with contextlib.suppress(NotFoundError):
            next(Finder(Store()).find(urls.join(prefix, source.folder, split)), None)
            found.append(split)
    return found


@dataclasses.dataclass(frozen=True)
class Conversion:
    """One source with its chosen splits, its raw folder and where its shards go."""

    source: Source
    splits: Sequence[str]
    raw: Raw
    prefix: str
    fetched: bool = False

    def folder(self, split: str) -> str:
        return urls.join(self.prefix, *filter(None, (self.source.folder, split)))

    def missing(self) -> list[Download]:
        needed = (file for split in self.splits for file in self.source.downloads(split))
        return self.raw.missing(needed)

    def fetch(self) -> tuple["Conversion", dict[str, str]]:
        """The conversion of the splits whose files could be had, and why each other's could not."""
        raw, missing, problems = self.raw, self.missing(), {}
        by_hand = list({file.url: file for file in missing if file.manual}.values())
        for split in self.splits:
            needed = self.source.downloads(split)
            if any(file in needed for file in by_hand):
                problems[split] = str(raw.absent(*by_hand))  # All at once, as each takes time.
                continue
            try:
                raw.fetch(file for file in missing if file in needed and not raw.has(file))
                for file in needed:
                    if raw.packed(file) and not raw.unpacked(file):
                        raw.path(file)  # Checks it.
            except FETCH_ERRORS as error:
                problems[split] = str(error)
        ready = [split for split in self.splits if split not in problems]
        return dataclasses.replace(self, splits=ready, fetched=True), problems

    def run(
        self, executor: Executor, samples_per_shard: int | None = None, overwrite: bool = False
    ) -> Iterator[tuple[str, Manifest]]:
        """Convert, and give each split's folder and manifest as it is finished."""
        if not self.fetched:
            self.raw.fetch(self.missing())
        jobs = self.source.jobs(self.raw, self.splits)
        writings = (
            self._writing(self._adjusted(job, samples_per_shard), overwrite) for job in jobs
        )
        groups: Iterable[list[Writing]] = ([writing] for writing in writings)
        if not self.source.folder:  # A user's samples may move from one split to another.
            groups = [together := list(writings)]
            self._refuse_old_splits(together, samples_per_shard)
        for group in groups:
            made = run_jobs(group, executor, self._check)
            for job, outputs, _ in group:
                for output in outputs.values():
                    yield output.folder, self._finish(job, output, made[output])

    def _finish(self, job: Job, output: Output, made: Manifest) -> Manifest:
        """Report the notes, and give kinds to a split that was up to date without them."""
        store, folder, declared = output.store, output.folder, self.source.kinds
        notes.report(open_index(store, folder, made.base.index), urls.redact(folder))
        given = {name: kind for name, kind in declared.items() if name in made.base.fields}
        known = {name: kind for name, kind in job.kinds.items() if name in made.base.fields}
        new = {name: kind for name, kind in known.items() if name not in made.kinds} | given
        return declare_kinds(store, folder, new) if new else made

    def _adjusted(self, job: Job, samples_per_shard: int | None) -> Job:
        """The job with the user's flags. Its `records` may still add to its own kinds."""
        kinds = ChainMap[str, Any](dict(self.source.kinds), cast(dict[str, Any], job.kinds))
        size = job.samples_per_shard if samples_per_shard is None else samples_per_shard
        return dataclasses.replace(job, samples_per_shard=size, kinds=kinds)

    def _writing(self, job: Job, overwrite: bool) -> Writing:
        outputs = {
            split: Output(self.raw.store, self.folder(split), self._describe(job, split), overwrite)
            for split in job.splits
            if split in self.splits
        }
        return Writing(job, outputs, f"{self.source.name} {', '.join(outputs)}")

    def _check(self, made: Mapping[Output, Manifest]) -> None:
        fields = {field for split in made.values() for field in split.base.fields}
        if fields and not self.source.folder:  # A published dataset's test split may lack some.
            require_known("--kind", self.source.kinds, fields)
            require_known(
                "--frame-fields", {f for m in made.values() for f in m.base.frame_fields}, fields
            )
        for out, split in made.items():
            check_kinds(split.base.kinds, split.base.fields, urls.redact(out.folder))
        if not self.source.folder:
            changed = {out.folder: split for out, split in made.items() if split != out.old}
            replacing.refuse_leaks(self.raw.store, changed, [out.folder for out in made])
        replaced = {
            out.folder: out.old
            for out in made
            if out.old and out.has_other_input and not out.overwrite
        }
        if replaced and (self.raw.partial or not self.source.folder):  # Else they can be remade.
            old = {at: open_index(self.raw.store, at, m.base.index) for at, m in replaced.items()}
            new = [open_index(out.store, out.folder, m.base.index) for out, m in made.items()]
            replacing.refuse_lost_samples(old, new)
        replacing.refuse_lost_fields(replaced, list(made.values()))

    def _refuse_old_splits(self, writings: Sequence[Writing], per_shard: int | None) -> None:
        """Raise if `--out` would keep a split of an earlier division of the same raw files."""
        present = replacing.splits_below(self.raw.store, self.prefix)
        written = {split for writing in writings for split in writing.outputs}
        for name in replacing.left_behind(present, written, self._origin()):
            fix = "Delete it, or choose another --out."
            if name in self.source.splits_in(self.raw):
                job = next(job for job in self.source.jobs(self.raw, [name]) if name in job.splits)
                described = self._describe(self._adjusted(job, per_shard), name)
                if described["signature"] == present[name].source.get("signature"):
                    continue
                fix = "Leave out --splits, so that all splits are converted anew."
            raise ConfigError(
                f"{urls.redact(self.folder(name))} is a split of an earlier conversion, with other "
                f"files or options. Its samples could be in the new splits too. {fix}"
            )

    def _origin(self) -> dict[str, str]:
        """The command and, for a user's own files, a hash of where they lie."""
        origin = {"command": f"convert {self.source.name}"}
        if not self.source.folder:
            place = urls.normalise(self.source.place_in(self.raw))
            place = os.path.realpath(place) if urls.is_local(place) else urls.redact(place)
            origin["raw"] = xxhash.xxh3_64_hexdigest(os.fsencode(place))
        return origin

    def conclusion(self) -> Iterable[str]:
        """What the source has to say after `run`."""
        return self.source._conclude(self.raw, {s: self.folder(s) for s in self.splits})

    def _describe(self, job: Job, split: str) -> dict[str, Any]:
        """Where the data came from, for the manifest."""
        options = dataclasses.asdict(self.source) | dict(self.raw.choices)
        for field in dataclasses.fields(self.source):
            is_unused = field.metadata.get("added") and options[field.name] == field.default
            if is_unused or field.name in self.source._keep_shards:
                del options[field.name]
        described = {
            "command": f"convert {self.source.name}",
            "options": json.loads(urls.redact(json.dumps(options, default=str))),
            "partial": self.raw.partial,
        }
        revision = self.source.revision
        basis = [described, revision, job.samples_per_shard, job.inputs]
        if revision > 1:  # An empty class folder changes labels, and no file.
            basis.append(job.labels)
        if self.source.kinds and not self.source.folder:  # They say how a user's files are read.
            basis.append(sorted(self.source.kinds.items()))
        signature = xxhash.xxh3_128_hexdigest(json.dumps(basis, default=str).encode())
        return {
            **described,
            **self._origin(),
            "split": split,
            "labels": job.labels,
            "signature": signature,
        }


def prepare(
    name: str,
    options: Mapping[str, Any] | None = None,
    *,
    raw: str | None = None,
    out: str | None = None,
    splits: str | None = None,
    mirror: str | None = None,
    download: bool = True,
    partial: bool = False,
    choices: Mapping[str, str] | None = None,
    kinds: Mapping[str, str] | None = None,
) -> list[Conversion]:
    """The conversions that `ocl-data convert NAME` runs. Nothing is fetched or written yet."""
    found, prefix = [], urls.normalise(out or default_prefix())
    failed: dict[str, str] = {}  # Shared, so that a dead address costs its time once.
    for kind in registry.find(name):
        own = {field.name for field in dataclasses.fields(kind)}
        source = kind(**{k: v for k, v in (options or {}).items() if k in own})
        source = source.with_kinds(kinds or {})
        if not source.folder and out is None:
            raise ConfigError(f"`convert {name}` writes straight into one folder: give --out.")
        if raw and not urls.is_local(urls.normalise(raw)) and not source.raw_may_be_url:
            raise ConfigError("--raw is a local folder. To fetch from your own copy, use --mirror.")
        root = Path(urls.normalise(raw or Path("data", source.raw_folder)))
        if not source.folder and raw and _lies_among_raw_files(str(out), raw):
            raise ConfigError("--out lies among the files of --raw. Choose a folder outside.")
        official = bool(source.folder) and not partial
        files = Raw(root, mirror, download, partial, Store(), raw, choices or {}, official)
        files = dataclasses.replace(files, failed=failed)
        is_named = {source.name, *source.aliases} & set(name.lower().split("+"))
        if not is_named and (lacking := source.lacking(files)):
            log.warning("%s is not converted, since %s has no %s.", source.name, root, lacking)
        else:
            found.append(Conversion(source, source.splits_in(files), files, prefix))
    known = list(dict.fromkeys(split for one in found for split in one.splits))
    chosen = None if splits is None else choose(splits, known, f"split of {name} called")
    conversions = []
    for one in found:
        wanted = _default_splits(one) if chosen is None else [s for s in one.splits if s in chosen]
        conversions += [dataclasses.replace(one, splits=wanted)] if wanted else []
    if not conversions:
        raise ConfigError(f"--splits names no split; choose from {', '.join(known)}.")
    return conversions


def _lies_among_raw_files(out: str, raw: str) -> bool:
    place, target = urls.normalise(raw), urls.normalise(out)
    is_pattern = not os.path.isdir(place) and "." in urls.name(place)
    return f"{target}/".startswith(f"{place}/") or (is_pattern and urls.parent(place) == target)


def _default_splits(conversion: Conversion) -> list[str]:
    source, raw = conversion.source, conversion.raw
    usual = [split for split in conversion.splits if split not in source.on_request]
    if raw.online or not raw.partial:
        return usual
    present = [s for s in usual if not raw.missing(source.downloads(s))]
    if present and present != usual:
        absent = ", ".join(split for split in usual if split not in present)
        log.warning("The excerpt in %s has no files for: %s.", raw.root, absent)
    return present or usual
