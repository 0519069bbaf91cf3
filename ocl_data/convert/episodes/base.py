"""What the converters of episodes share: their options, their splits and their jobs."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from ocl_data.convert import notes, splitting
from ocl_data.convert.episodes.sample import (
    Episode,
    EpisodeReader,
    MakeEpisode,
    OpenEpisode,
    matches,
)
from ocl_data.convert.episodes.tree import FileStat
from ocl_data.convert.episodes.values import field_name
from ocl_data.convert.source import Job, OwnSource, Raw, option
from ocl_data.errors import ConfigError, DataError, suggest
from ocl_data.types import Kind

log = logging.getLogger(__name__)
TRAIN = "train"
UNLISTED = "unlisted"  # The split of episodes that the source's own splits leave out.
_SHARD_BYTES = 100e6
_FEWEST_SHARDS = 16  # A worker writes a whole shard, so even a small dataset should make several.
_SMALLEST_SHARD = 1e6
# Hugging Face's keywords, which count between the signs - . _ /, spaces and digits.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)"
    r"(?![^-._ 0-9/])"
)


def split_words(name: str) -> set[str]:
    """The names of splits in a file's or a folder's name."""
    return set(_SPLIT_WORD.findall(name.lower()))


def by_number(path: str) -> list[str | int]:
    """Sorts ep_2 before ep_10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)]


def check_split_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise DataError(f"The split {name!r} cannot name a folder. Rename it in the metadata.")
    return name


def listed(text: str | None) -> list[str]:
    """The entries of a comma-separated option."""
    return [entry.strip() for entry in (text or "").split(",") if entry.strip()]


def require_matches(flag: str, patterns: Iterable[str], known: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in known):
            raise ConfigError(
                f"{flag} names {pattern!r}, which matches none of {notes.some(known)}."
                f"{suggest(pattern, known)}"
            )


def signature_of(files: Mapping[str, FileStat]) -> str:
    """A text that changes when one of these files does."""
    digest = xxhash.xxh3_128()
    for entry in sorted(files.items()):
        digest.update(ascii(entry).encode())
    return digest.hexdigest()


def samples_per_shard(count: int, sample_bytes: float, most: int = 1000) -> int:
    size = count * sample_bytes
    shards = max(size / _SHARD_BYTES, min(size / _SMALLEST_SHARD, _FEWEST_SHARDS), 1)
    return max(min(math.ceil(count / shards), most), 1)


def describe_fields(title: str, kinds: Mapping[str, Kind], names: Iterable[str]) -> Iterator[str]:
    shown = [name if kinds[name] == Kind() else f"{name} ({kinds[name]})" for name in sorted(names)]
    if shown:
        yield f"{title}: {', '.join(shown)}"


class Listing(NamedTuple):
    """The episodes of a dataset, before any is read."""

    layout: str
    episodes: list[Episode]
    open: OpenEpisode
    files: Mapping[str, FileStat]  # All that are read.
    left_out: Sequence[str] = ()  # Files that no episode has a place for.
    ignored: Sequence[str] = ()  # Files that `--ignore` matches.


class _FoundEpisodes(NamedTuple):
    listing: Listing
    episodes: list[Episode]  # After `--ratios` and `--skip`.
    make: MakeEpisode


@dataclass(frozen=True)
class EpisodeSource(OwnSource):
    """A dataset whose sample is an episode."""

    raw_may_be_url = True

    ratios: str | None = option(None, "Divide the episodes, such as train=0.9,val=0.1.")
    seed: int = option(0, "The seed of that division.")
    group: str | None = option(None, splitting.GROUP_HELP)
    ignore: str | None = option(None, "Leave out these fields or files, such as 'next_obs_*'.")
    whole: str | None = option(None, "Arrays that hold one value for the episode, not per step.")
    skip: str | None = option(None, "Leave out the episodes with these keys, such as 3,17.")

    def listing(self, raw: Raw) -> Listing:
        raise NotImplementedError

    def reader(self, listing: Listing) -> EpisodeReader:
        return EpisodeReader(listing.open, listed(self.ignore), listed(self.whole))

    def _divided(self, episodes: list[Episode]) -> list[Episode]:
        if not self.ratios:
            if self.group:
                raise ConfigError(
                    "--group says what --ratios keeps together. Give both or neither."
                )
            return episodes
        ratios = splitting.parse_ratios(self.ratios)
        divided = splitting.split_to_divide({episode.split for episode in episodes}, ratios)
        keys = [episode.key for episode in episodes if episode.split == divided]
        groups = splitting.groups_of(keys, self.group or "none")
        splits = iter(splitting.assign_groups(groups, ratios, self.seed))
        return [e._replace(split=next(splits)) if e.split == divided else e for e in episodes]

    def _survey(self, raw: Raw) -> _FoundEpisodes:
        if "survey" not in raw.found:
            listing, skip = self.listing(raw), listed(self.skip)
            require_matches("--skip", skip, [episode.key for episode in listing.episodes])
            # After the division, so that leaving one out moves no other to another split.
            episodes = [e for e in self._divided(listing.episodes) if not matches(e.key, skip)]
            if not episodes:
                raise DataError(f"{raw.given or raw.root} has no episode to convert. Check --raw.")
            for split in {episode.split for episode in episodes}:
                check_split_name(split)
            make = MakeEpisode.of(read := self.reader(listing), episodes, self.kinds)
            for flag in ("whole", "channels_first", "flip_rows"):
                require_matches(f"--{flag.replace('_', '-')}", getattr(read, flag), [*make.kinds])
            raw.found["survey"] = _FoundEpisodes(listing, episodes, make)
        found: _FoundEpisodes = raw.found["survey"]
        return found

    def splits_in(self, raw: Raw) -> Sequence[str]:
        return sorted({episode.split for episode in self._survey(raw).episodes})

    def describe(self, raw: Raw) -> Iterator[str]:
        listing, episodes, make = self._survey(raw)
        kinds, ignore = make.all_kinds, make.read.ignore
        yield f"Layout: {listing.layout}"
        yield from describe_fields("Per step", kinds, set(make.per_step) - make.longer)
        yield from describe_fields("Per step, and one more", kinds, make.longer)
        yield from describe_fields(
            "Per episode", kinds, {*make.kinds, *make.extras} - set(make.per_step)
        )
        for split, count in sorted(Counter(episode.split for episode in episodes).items()):
            yield f"Split {split}: {count:,} episode(s)"
        ignored = [n for n in make.names if matches(n, ignore) or matches(field_name(n), ignore)]
        if ignore:
            yield f"Left out by --ignore: {notes.some([*ignored, *listing.ignored]) or 'nothing'}"
        if skipped := len(listing.episodes) - len(episodes):
            yield f"Left out by --skip: {skipped:,} episode(s)"
        if listing.left_out:
            log.warning("No episode has a place for %s.", notes.some(listing.left_out))

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        listing, episodes, make = self._survey(raw)
        each = sum(file.size for file in listing.files.values()) / len(listing.episodes)
        inputs = signature_of(listing.files)
        for split in splits:
            own = [episode for episode in episodes if episode.split == split]
            size = samples_per_shard(len(own), each)
            yield Job.of(split, own.copy, make, inputs, size, make.per_step, kinds=make.all_kinds)
