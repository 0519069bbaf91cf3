"""`convert episodes`: finds a user's HDF5 files, `.npz` files or folders, and their splits."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ocl_data.convert.episodes import folders, hdf5
from ocl_data.convert.episodes.base import (
    TRAIN,
    EpisodeSource,
    Listing,
    by_number,
    listed,
    split_words,
)
from ocl_data.convert.episodes.sample import Episode, EpisodeReader, matches
from ocl_data.convert.episodes.tree import FileStat, RawTree
from ocl_data.convert.source import PICTURES, Raw, option
from ocl_data.errors import ConfigError, DataError

_OTHER_COMMANDS = {"meta/info.json": "lerobot", "dataset_info.json": "rlds", ".parquet": "parquet"}


def _top(path: str) -> str:
    return path.partition("/")[0]


def _key(path: str, splits: Mapping[str, str]) -> str:
    """A path without a first folder that is called just as its split is."""
    top, _, rest = path.partition("/")
    return rest if rest and splits.get(top) == top else path


@dataclass(frozen=True)
class Episodes(EpisodeSource):
    """Your own episodes: HDF5 files, .npz files, or a folder of frames and arrays for each."""

    name, picture_options = "episodes", PICTURES
    example = "--raw demos.hdf5 --out outputs/mine"

    split_names: bool | None = option(None, "Whether the names in --raw, as val/, are splits.")
    filter_keys: str | None = option(None, "The masks of a robomimic file that are its splits.")
    depth: int | None = option(None, "How many folders, or HDF5 groups, deep an episode lies.")
    allow_gaps: bool = option(False, "The numbers of frames only give their order.")
    one_episode: bool = option(False, "A file or folder is one episode, whatever its `done` says.")
    channels_first: str | None = option(None, "Arrays T,C,H,W to store as T,H,W,C.")
    flip_rows: str | None = option(None, "Arrays of frames to turn upside down, such as '*_rgb'.")

    def reader(self, listing: Listing) -> EpisodeReader:
        flags = {"channels_first": listed(self.channels_first), "flip_rows": listed(self.flip_rows)}
        return dataclasses.replace(super().reader(listing), **flags)  # type: ignore[arg-type]

    def _splits(self, tree: RawTree, paths: Collection[str]) -> dict[str, str]:
        """The split of each file or folder at the top, if their names are splits."""
        words = {top: split_words(top) for top in sorted(set(map(_top, paths)))}
        named = [top for top in words if words[top]]
        if self.split_names is False or (not self.split_names and (tree.only or not named)):
            return {}
        if unclear := [top for top in words if len(words[top]) != 1]:
            hint = f"{named[0]} in {tree.where()} may name a split, but " if named else ""
            raise ConfigError(
                f"{hint}{unclear[0]} names no split, or several. Rename it or leave it out with "
                "--ignore. If the names are no splits, pass --no-split-names."
            )
        return {top: found.pop() for top, found in words.items()}

    def listing(self, raw: Raw) -> Listing:
        tree, ignore = RawTree.of(raw, (*hdf5.ENDINGS, ".npz")), listed(self.ignore)
        if self.depth is not None and (self.depth < 0 or self.filter_keys):
            raise ConfigError("--depth is a number from 0 up, and does not go with --filter-keys.")
        found = tree.files()
        ignored = [p for p in found if any(matches(part, ignore) for part in (p, *p.split("/")))]
        paths = sorted(found.keys() - set(ignored), key=by_number)
        archives = [path for path in paths if path.lower().endswith(hdf5.ENDINGS)]
        others = list(filter(folders.holds_steps, paths))
        for ending, command in _OTHER_COMMANDS.items():
            if not archives and any(path.endswith(ending) for path in paths):
                raise ConfigError(f"{tree.where()} has {ending}. Use `ocl-data convert {command}`.")
        if not archives and not others:
            raise DataError(
                f"{tree.where()} has no HDF5 files, arrays, videos or numbered pictures. Check "
                "--raw."
            )
        if archives and others:
            raise ConfigError(
                f"{tree.where()} has HDF5 files, such as {archives[0]}, and also {others[0]}. An "
                "episode is read from one or the other: leave some out with --ignore."
            )
        splits = self._splits(tree, archives or others)
        if archives:
            listing = self._hdf5(raw, tree, archives, splits, found)
        else:
            listing = self._files(raw, tree, paths, splits, found)
        left_out = [path for path in paths if path not in listing.files]
        return listing._replace(left_out=left_out, ignored=ignored)

    def _hdf5(
        self,
        raw: Raw,
        tree: RawTree,
        paths: Sequence[str],
        splits: Mapping[str, str],
        found: Mapping[str, FileStat],
    ) -> Listing:
        masks = listed(self.filter_keys)
        read = hdf5.Hdf5Files(tree, masks, self.depth, raw.partial, self.one_episode)
        layouts, episodes = set[str](), list[Episode]()
        for path in paths:
            layout, own = read.episodes(path)
            layouts.add(layout)
            stem, named = _key(path, splits).rpartition(".")[0], splits.get(_top(path), TRAIN)
            if named != TRAIN and any(episode.split != TRAIN for episode in own):
                raise ConfigError(
                    f"{tree.where(path)} has splits of its own, but its name puts it into "
                    f"{named!r}. Pass --no-split-names to go by its own."
                )
            for episode in own:
                parts = [stem] if len(paths) > 1 or not episode.key else []
                key = "/".join(filter(None, [*parts, episode.key]))
                split = episode.split if named == TRAIN else named
                episodes.append(episode._replace(key=key, split=split))
        beside = list(map(hdf5.json_beside, paths))
        lists = tree.stats(beside) if tree.only else {p: found[p] for p in beside if p in found}
        files = {path: found[path] for path in paths} | lists
        return Listing(f"HDF5, {' and '.join(sorted(layouts))}", episodes, read, files)

    def _files(
        self,
        raw: Raw,
        tree: RawTree,
        paths: Sequence[str],
        splits: Mapping[str, str],
        found: Mapping[str, FileStat],
    ) -> Listing:
        if self.filter_keys:
            raise ConfigError("--filter-keys names masks in robomimic's HDF5 files. Leave it out.")
        data, episodes = list(filter(folders.holds_steps, paths)), list[Episode]()
        if self.depth is None and all(path.lower().endswith(".npz") for path in data):
            layout = "an .npz file per episode"
            for path in data:
                key, split = _key(path, splits).rpartition(".")[0], splits.get(_top(path), TRAIN)
                episodes.append(Episode(key, split, path, (None, [path])))
        else:
            layout = "a folder per episode"
            top = int(bool(splits) and all(name.lower() == splits[name] for name in splits))
            for folder, own in folders.by_episode(paths, top, self.depth).items():
                key = _key(folder, splits) or tree.where().rpartition("/")[2]
                split = splits.get(_top(folder), TRAIN)
                episodes.append(Episode(key, split, folder or ".", (folder, own)))
        files = {path: found[path] for episode in episodes for path in episode.address[1]}
        read = folders.EpisodeFiles(tree, raw.exif, self.allow_gaps, self.one_episode)
        return Listing(layout, episodes, read, files)
