"""`convert parquet`: tables as Hugging Face's `datasets` writes them, a row to a sample."""

import bisect
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ocl_data.convert import notes, splitting
from ocl_data.convert.episodes import arrow, base, parquet_splits
from ocl_data.convert.episodes.parquet_cells import Cell, cells, descriptions, plain_value
from ocl_data.convert.episodes.sample import fields_of, matches
from ocl_data.convert.episodes.tree import FileStat, RawTree, naming
from ocl_data.convert.episodes.values import (
    IDS,
    IMAGE,
    TEXT,
    FieldValue,
    OnePicture,
    PictureFrames,
    Single,
    VideoFrames,
    field_name,
    is_picture,
    picture_mode,
)
from ocl_data.convert.source import PICTURES, Job, OwnSource, Raw, option
from ocl_data.errors import ConfigError, DataError, require_known
from ocl_data.shards.codecs import video
from ocl_data.shards.write.encoding import Encoded, encode_sample
from ocl_data.types import Kind

log = logging.getLogger(__name__)
_ENDINGS = (".parquet", ".pq")
_EPISODE = "episode_index"  # LeRobot's column. `--ratios` divides no episode.
_MOST_PER_SHARD = 10_000


class _RowGroup(NamedTuple):
    first: int  # The number of its first row in the split.
    path: str
    number: int
    row_in_file: int


@dataclass
class _Columns:
    """What the files say of their fields."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    labels: dict[str, list[str]] = field(default_factory=dict)
    frame_fields: set[str] = field(default_factory=set)
    files: dict[str, str] = field(default_factory=dict)  # "picture", "video" or "bytes".
    modes: dict[str, str] = field(default_factory=dict)  # Of the first picture, where it decided.


def _kept_columns(schema: Any, ignore: Sequence[str]) -> list[str]:
    if len(set(schema.names)) < len(schema.names):
        raise DataError("two of its columns have one name. Rename one.")
    return list(fields_of(schema.names, ignore).values())


def _fields(table: Any, described: Mapping[str, Any], ignore: Sequence[str]) -> dict[str, Cell]:
    """Those of a table of one row, or all that a table of none can have."""
    found = [
        c for name in table.column_names for c in cells(name, table[name], described.get(name))
    ]
    by_name = {cell.name: cell for cell in found}
    if len(by_name) < len(found):
        raise DataError("a column has the name of a struct's entry. Rename it.")
    return {own: by_name[name] for own, name in fields_of(by_name, ignore).items()}


class _MakeRow:
    """Makes the sample of a row, from its number in the source's split."""

    def __init__(
        self,
        tree: RawTree,
        groups: Sequence[_RowGroup],
        columns: _Columns,
        ignore: Sequence[str],
        exif: str | None,
    ) -> None:
        self._tree, self._groups, self._columns = tree, groups, columns
        self._ignore, self._exif, self._reader = ignore, exif, arrow.RowGroups(tree)
        self._file: tuple[str, list[str], Mapping[str, Any]] = "", [], {}

    def __call__(self, row: int) -> Encoded:
        group = self._groups[bisect.bisect(self._groups, row, key=lambda group: group.first) - 1]
        origin = f"{group.path}, row {group.row_in_file + row - group.first}"
        sample: dict[str, Any] = {}
        with naming(f"Sample '{row}' ({origin})"):
            if self._file[0] != group.path:
                schema = self._reader.footer(group.path)[1]
                described = descriptions(schema, group.path)
                self._file = group.path, _kept_columns(schema, self._ignore), described
            table = self._reader.read(group.path, group.number, self._file[1])
            noted = []
            found = _fields(table.slice(row - group.first, 1), self._file[2], self._ignore)
            for name, cell in found.items():
                with naming(f"the field {name!r}"):
                    if value := self._value(name, cell):
                        kind = self._columns.kinds.get(name, Kind())
                        sample[name] = value.member(name, kind, name in self._columns.frame_fields)
                        noted.append(value.note)
        return encode_sample(sample | {"__key__": row, "__origin__": notes.origin(origin, *noted)})

    def _value(self, name: str, cell: Cell) -> FieldValue | None:
        if not cell.holds_files:
            return plain_value(cell)
        if not (entries := cell.values.to_pylist()):
            return None
        files, form = [arrow.file_bytes(self._tree, e) for e in entries], self._columns.files[name]
        if form == "picture" and len(cell.shape) < 2:
            self._check_mode(name, files[0])
            if cell.shape:
                return PictureFrames.of(files, self._exif)
            return OnePicture(files[0], "the picture", self._exif)
        if cell.shape:
            raise DataError("it is a list of files, which is not read. Leave it out with --ignore.")
        if form == "bytes":
            return Single("bin", files[0])
        path = entries[0]["path"] if isinstance(entries[0], dict) else None
        extension = (path or "").rpartition(".")[2].lower()
        return VideoFrames(extension if extension in video.EXTENSIONS else "mp4", lambda: files[0])

    def _check_mode(self, name: str, data: bytes) -> None:
        """Among grey pictures, one with a palette may be a picture or a mask. So may the first."""
        first = self._columns.modes.get(name, "colour")
        if first != "colour" and (first == "palette") != (
            picture_mode(data, "the picture") == "palette"
        ):
            raise ConfigError(
                "only some of its pictures have a palette. Say what it holds with "
                f"--kind {name}=ids or --kind {name}=image."
            )


class _Tables(NamedTuple):
    tree: RawTree
    files: Mapping[str, FileStat]
    left_out: Sequence[str]
    columns: _Columns
    groups: Mapping[str, list[_RowGroup]]  # By the source's splits.
    rows: Mapping[str, tuple[str, Sequence[int]]]  # By ours: the source's split, and rows of that.


@dataclass(frozen=True)
class Parquet(OwnSource):
    """Parquet files, such as a dataset from the Hugging Face Hub. A row is a sample."""

    name, picture_options, raw_may_be_url = "parquet", PICTURES, True
    example = "--raw hf://datasets/OWNER/NAME --out outputs/mine"

    config: str | None = option(None, "One of the configurations in the dataset's README.md.")
    ratios: str | None = option(None, "Divide the rows, such as train=0.9,val=0.1.")
    seed: int = option(0, "The seed of that division.")
    group: str | None = option(None, "A column whose equal rows --ratios keeps together, or none.")
    ignore: str | None = option(None, "Leave out these fields or files, such as 'depth,*_url'.")

    def _add_types(self, columns: _Columns, found: Mapping[str, Cell]) -> None:
        """What the schema alone says."""
        for name, cell in found.items():
            kind = TEXT if arrow.is_text(cell.values.type) else Kind()
            if cell.is_label:
                kind, names = Kind("label"), parquet_splits.class_names(cell.feature.get("names"))
                if columns.labels.setdefault(name, names) != names:
                    raise DataError(f"another file has other class names for {name!r}.")
            if not cell.holds_files:
                columns.kinds.setdefault(name, self.kinds.get(name, kind))

    def _add_files(self, columns: _Columns, name: str, cell: Cell, data: bytes) -> None:
        """What a field of files holds, by its description or else by its first file."""
        declared = self.kinds.get(name)
        is_shown = declared is not None and declared.name in ("image", "ids", "depth")
        if cell.type == "Video" or (is_shown and data[4:8] == b"ftyp"):
            form, kind = "video", IMAGE
        elif cell.type == "Image" or is_picture(data) or is_shown:
            form, kind = "picture", IMAGE
            if declared is None and cell.feature.get("mode") in (None, "P"):
                columns.modes[name] = picture_mode(data, f"The first picture of {name!r}")
                kind = IDS if columns.modes[name] == "palette" else IMAGE
        else:
            form, kind = "bytes", Kind()
        columns.files[name], columns.kinds[name] = form, declared or kind
        if form == "video" or (form == "picture" and cell.shape):
            columns.frame_fields.add(name)

    def _read_file(self, tree: RawTree, path: str, columns: _Columns) -> tuple[list[int], set[str]]:
        """Add what a file says to `columns`, and return its row groups' sizes and its fields."""
        reader, ignore = arrow.RowGroups(tree), base.listed(self.ignore)
        schema = reader.footer(path)[1]
        with naming(tree.where(path)):
            described, empty = descriptions(schema, path), schema.empty_table()
            found = _fields(empty.select(_kept_columns(schema, ignore)), described, ignore)
            self._add_types(columns, found)
        unseen = {n for n, cell in found.items() if cell.holds_files and n not in columns.files}
        holders = [
            top
            for top in schema.names
            if any(f"{found[n].name}.".startswith(f"{top}.") for n in unseen)
        ]
        for table in reader.tables(path, holders) if unseen else ():
            is_empty = all(column.null_count == len(table) for column in table.columns)
            for row in range(0 if is_empty else len(table)):
                with naming(tree.where(path)):
                    for name, cell in _fields(table.slice(row, 1), described, ignore).items():
                        if name in unseen and len(cell.values):
                            data = arrow.file_bytes(tree, cell.values[0].as_py())
                            self._add_files(columns, name, cell, data)
                            unseen.remove(name)
                if not unseen:
                    return reader.sizes(path), set(found)
        return reader.sizes(path), set(found)

    def _divided(self, tree: RawTree, paths: Sequence[str], count: int) -> list[str]:
        ratios, reader = splitting.parse_ratios(self.ratios or ""), arrow.RowGroups(tree)
        column = self.group or (
            _EPISODE if _EPISODE in reader.footer(paths[0])[1].names else "none"
        )
        groups: Sequence[Any] = range(count)
        if column != "none":
            require_known("--group", [column], reader.footer(paths[0])[1].names)
            tables = (table for path in paths for table in reader.tables(path, [column]))
            groups = [str(value) for table in tables for value in table[0].to_pylist()]
        return splitting.assign_groups(groups, ratios, self.seed)

    def _survey(self, raw: Raw) -> _Tables:
        if "tables" not in raw.found:
            raw.found["tables"] = self._read(raw)
        found: _Tables = raw.found["tables"]
        return found

    def _read(self, raw: Raw) -> _Tables:
        if self.group and not self.ratios:
            raise ConfigError("--group says what --ratios keeps together. Give both or neither.")
        tree, ignore = RawTree.of(raw, _ENDINGS), base.listed(self.ignore)
        files = {path: stat for path, stat in tree.files().items() if not matches(path, ignore)}
        if "meta/info.json" in files:
            raise ConfigError(f"{tree.where()} has meta/info.json. Use `ocl-data convert lerobot`.")
        paths = [path for path in files if path.lower().endswith(_ENDINGS)]
        card = parquet_splits.read_card(tree, parquet_splits.CARD in files)
        config = parquet_splits.chosen_config(card, self.config)
        splits = parquet_splits.files_by_split(config, paths)
        if paths and not (raw.partial or tree.only):
            parquet_splits.require_all_shards(tree, splits)
        columns, groups = _Columns(), dict[str, list[_RowGroup]]()
        rows: dict[str, tuple[str, Sequence[int]]] = {}
        for split, own in splits.items():
            count, first_fields = 0, None
            for path in own:
                sizes, fields = self._read_file(tree, path, columns)
                first_fields = fields if first_fields is None else first_fields
                if differing := sorted(fields ^ first_fields):
                    raise DataError(
                        f"Only one of {own[0]} and {path} has the field {differing[0]!r}. Name the "
                        "folder of one table with --raw, or leave the field out with --ignore."
                    )
                before = count
                for number, size in enumerate(sizes):
                    groups.setdefault(split, []).append(
                        _RowGroup(count, path, number, count - before)
                    )
                    count += size
            if count:
                rows[base.check_split_name(split)] = split, range(count)
        if not rows:
            raise DataError(f"{tree.where()} has no rows in Parquet files. Check --raw.")
        require_known("--kind", self.kinds, sorted(columns.kinds))
        for name, names in parquet_splits.card_labels(card, config).items():
            if (own_name := field_name(name)) in columns.kinds:
                columns.labels[own_name] = names
                columns.kinds[own_name] = self.kinds.get(own_name, Kind("label"))
        if self.ratios:
            divided = splitting.split_to_divide(rows, splitting.parse_ratios(self.ratios))
            assigned = self._divided(tree, splits[divided], len(rows.pop(divided)[1]))
            for split in sorted(set(assigned)):
                rows[split] = divided, [row for row, one in enumerate(assigned) if one == split]
        used = {path for own in splits.values() for path in own}
        left_out = [] if config.data_files or config.data_dir else sorted(set(paths) - used)
        # Pictures that the rows name by their paths count too.
        read = {path: stat for path, stat in files.items() if path in used or path not in paths}
        return _Tables(tree, read, left_out, columns, groups, rows)

    def splits_in(self, raw: Raw) -> Sequence[str]:
        return list(self._survey(raw).rows)

    def describe(self, raw: Raw) -> Iterator[str]:
        found = self._survey(raw)
        yield from base.describe_fields("Fields", found.columns.kinds, found.columns.kinds)
        for split, (_, rows) in found.rows.items():
            yield f"Split {split}: {len(rows):,} row(s)"
        if found.left_out:
            log.warning("No split is named by %s, which is left out.", notes.some(found.left_out))

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        found = self._survey(raw)
        columns, inputs = found.columns, base.signature_of(found.files)
        total = sum(len(rows) for _, rows in found.rows.values())
        each = sum(file.size for file in found.files.values()) / total
        for split in splits:
            source, rows = found.rows[split]
            how = columns, base.listed(self.ignore), raw.exif
            yield Job.of(
                split,
                lambda rows=rows: rows,  # type: ignore[misc]
                _MakeRow(found.tree, found.groups[source], *how),
                inputs,
                base.samples_per_shard(len(rows), each, _MOST_PER_SHARD),
                tuple(sorted(columns.frame_fields)),
                labels=columns.labels,
                kinds=columns.kinds,
            )
