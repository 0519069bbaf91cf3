"""Rewrites a user's OCLF configs. Only the characters concerned change, so comments survive."""

import difflib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from ocl_data.config.mistakes import unloadable
from ocl_data.config.oclf_shards import FILES, read_range
from ocl_data.convert.formats.text import decode_text
from ocl_data.errors import DataError, NotFoundError
from ocl_data.storage import local

_DATA_MODULES = re.compile(r"(?<![\w./-])ocl(?=\.(datasets|transforms|preprocessing)\b)")
_RESIZE = re.compile(
    r"torchvision\.transforms\.(\w+\.)*(Resize|RandomResizedCrop|resize|resized_crop)"
)
_CLEVR6 = re.compile(r"(?<![\w-])clevr6(?=(\.yaml)?(@|[\"']?$))")
WHY = {
    "rename": "The data modules are now in ocl_data. Model targets stay as they are.",
    "antialias": "torchvision now antialiases by default, which would change OCLF's pixels.",
    "decord": "Video is decoded with PyAV, which needs no decord context.",
    "clevr6": "OCLF's clevr6 keeps up to five objects. That is now clevr5; clevr6 keeps six.",
    "folders": "Splits that ocl_data converts have other shard numbers, and know their size.",
}


class _Edit(NamedTuple):
    start: int
    stop: int
    text: str
    reason: str


class Migration(NamedTuple):
    path: Path
    before: str
    after: str
    encoding: str
    reasons: list[str]
    left: tuple[str, ...] = ()  # What `folders` could not decide, for the user to look at.

    def diff(self) -> str:
        lines = self.before.splitlines(), self.after.splitlines()
        return "\n".join(difflib.unified_diff(*lines, str(self.path), str(self.path), lineterm=""))

    def write(self) -> None:
        with local.atomic(self.path.resolve()) as temporary:
            temporary.write_bytes(self.after.encode(self.encoding))
            shutil.copymode(self.path, temporary)


def _entry(node: Node, name: str) -> tuple[Node, Node] | None:
    entries = node.value if isinstance(node, MappingNode) else ()
    return next(((key, value) for key, value in entries if key.value == name), None)


def _value(node: Node, name: str) -> str:
    entry = _entry(node, name)
    return str(entry[1].value) if entry else ""


def _end(node: Node) -> int:
    """Where a node's own text ends. A block's mark lies beyond the comments that follow it."""
    if isinstance(node, ScalarNode) or getattr(node, "flow_style", False):
        return int(node.end_mark.index)
    last = node.value[-1]
    return _end(last[1] if isinstance(node, MappingNode) else last)


class _Editor:
    def __init__(self, text: str, in_dataset_group: bool, own_clevr6: bool) -> None:
        self.text, self._in_dataset_group, self._own_clevr6 = text, in_dataset_group, own_clevr6
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._seen: set[int] = set()
        self.left: list[tuple[int, str]] = []

    def _line_end(self, position: int) -> int:
        found = re.compile(r"\r?\n|$").search(self.text, position)
        assert found is not None
        return found.start()

    def _replace(
        self, node: Node, pattern: re.Pattern[str], text: str, why: str
    ) -> Iterator[_Edit]:
        for match in pattern.finditer(self.text, node.start_mark.index, node.end_mark.index):
            yield _Edit(*match.span(), text, why)

    def edits(self, node: Node, on_pillow: bool = False) -> Iterator[_Edit]:
        if id(node) in self._seen:  # An alias of what has been edited at its anchor.
            return
        self._seen.add(id(node))
        if isinstance(node, ScalarNode):
            yield from self._replace(node, _DATA_MODULES, "ocl_data", "rename")
        elif isinstance(node, SequenceNode):
            for item in node.value:
                yield from self.edits(item, on_pillow)
                name = _value(item, "_target_").rpartition(".")[2]
                on_pillow = name == "ToPILImage" or (on_pillow and not name.endswith("ToTensor"))
        else:
            yield from () if on_pillow else self._antialias(node)  # Pillow always antialiases.
            yield from self._decord(node)
            for _, value in node.value:
                yield from self.edits(value)

    def _antialias(self, node: Node) -> Iterator[_Edit]:
        target = _entry(node, "_target_")
        if not target or not _RESIZE.fullmatch(str(target[1].value)) or _entry(node, "antialias"):
            return
        if "nearest" in _value(node, "interpolation").lower():
            return
        at, text = _end(target[1]), ", antialias: false"
        if not getattr(node, "flow_style", False):
            indent = " " * target[0].start_mark.column
            at, text = self._line_end(at), f"{self._newline}{indent}antialias: false"
        yield _Edit(at, at, text, "antialias")

    def _decord(self, node: Node) -> Iterator[_Edit]:
        if not (entry := _entry(node, "ctx")) or not _value(entry[1], "_target_").startswith(
            "decord."
        ):
            return
        start, stop = entry[0].start_mark.index, _end(entry[1])
        if stop < start:  # An alias, whose node lies at its anchor.
            alias = re.compile(r"\*[^\s,}]+").search(self.text, start)
            stop = alias.end() if alias else start
        if getattr(node, "flow_style", False):
            comma = re.compile(r"\s*,\s*|").match(self.text, stop)
            yield _Edit(start, comma.end() if comma else stop, "", "decord")
            return
        column, stop = entry[0].start_mark.column, self._line_end(stop)
        kept = re.findall(r"(?<=\s)#[^\r\n]*", self.text[start:stop])
        kept += ["{}"] if len(node.value) == 1 else []
        lines = "".join(f"{self._newline}{' ' * column}{line}" for line in kept)
        dash = self.text[start - column : start].rstrip()  # If the entry begins a list's item.
        first = start - column + (len(dash) or -len(self._newline))
        yield _Edit(first, stop, lines, "decord")

    def folders(self, node: Node, seen: set[int]) -> Iterator[_Edit]:
        """Folders for the ranges that are a whole split, and no size where it is that split's."""
        if isinstance(node, ScalarNode) or id(node) in seen:
            return
        seen.add(id(node))
        for split in ("train", "val", "test"):
            yield from self._folder(node, split)
        for child in node.value:
            yield from self.folders(child[1] if isinstance(node, MappingNode) else child, seen)

    def _folder(self, node: Node, split: str) -> Iterator[_Edit]:
        shards, size = _entry(node, f"{split}_shards"), _entry(node, f"{split}_size")
        items = [shards[1]] if shards else []
        items = items[0].value if items and isinstance(items[0], SequenceNode) else items
        tars = [item for item in items if isinstance(item, ScalarNode) and ".tar" in item.value]
        ranges = [read_range(item.value) for item in tars]
        if problem := next((one.problem for one in ranges if one.problem), None):
            fix = "Name the folder, and choose a part with `Take` or `Filter`"
            self.left.append((tars[0].start_mark.line, f"{problem}. {fix}."))
            return
        for item in tars:
            yield from self._replace(item, FILES, "", "folders")
        if not size or not str(size[1].value).isdecimal():
            return
        whole = int(size[1].value) == sum(one.size for one in ranges)
        if tars and len(tars) == len(items) and whole:
            yield from self._replace(size[1], re.compile(r"\d+$"), "null", "folders")
        else:
            fix = "Check it against the new shards, or set it to null"
            problem = f"{split}_size is not that of a whole split named beside it"
            self.left.append((size[0].start_mark.line, f"{problem}. {fix}."))

    def defaults(self, root: Node) -> Iterator[_Edit]:
        listed = _entry(root, "defaults")
        if self._own_clevr6 or not listed or not isinstance(listed[1], SequenceNode):
            return
        for item in listed[1].value:
            pairs = item.value if isinstance(item, MappingNode) else [(None, item)]
            for group, choice in pairs:
                path = str(choice.value if group is None else f"{group.value.split('@')[0]}/x")
                folder = path.partition("@")[0].rpartition("/")[0].split("/")[-1].split(" ")[-1]
                if folder == "dataset" or (not folder and self._in_dataset_group):
                    yield from self._replace(choice, _CLEVR6, "clevr5", "clevr6")


def _migrate_file(path: Path, own_clevr6: bool, folders: bool) -> Migration:
    data = path.read_bytes()
    before = after = decode_text(data, str(path))
    editor = _Editor(before, path.resolve().parent.name == "dataset", own_clevr6)
    try:
        roots = list(yaml.compose_all(before, yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise DataError(f"{unloadable(str(path), error)} Nothing was changed.") from None
    edits = [edit for root in roots for edit in (*editor.edits(root), *editor.defaults(root))]
    if folders:  # A set, since an alias gives its anchor's edit again.
        edits += {edit for root in roots for edit in editor.folders(root, set())}
    for edit in sorted(edits, reverse=True):
        after = after[: edit.start] + edit.text + after[edit.stop :]
    reasons = [text for name, text in WHY.items() if any(edit.reason == name for edit in edits)]
    left = tuple(f"{path}, line {line + 1}: {text}" for line, text in sorted(set(editor.left)))
    return Migration(path, before, after, json.detect_encoding(data), reasons, left)


def migrations(path: Path, folders: bool = False) -> list[Migration]:
    """The changes to a YAML file, or to all below a folder. Nothing is written yet."""
    found = (p for p in path.rglob("*.y*ml") if p.suffix in (".yaml", ".yml") and p.is_file())
    visible = (p for p in found if not any(n.startswith(".") for n in p.relative_to(path).parts))
    files = [path] if path.is_file() else sorted(visible)
    if not files:
        raise NotFoundError(f"There is no YAML file at {path}. Name a file or a folder of configs.")
    # A user's own clevr6 keeps its predicate, so references to it stay right.
    parents = (above for file in files for above in file.resolve().parents)
    own_clevr6 = any((folder / "dataset/clevr6.yaml").exists() for folder in parents)
    made = [_migrate_file(file, own_clevr6, folders) for file in files]
    return [one for one in made if one.after != one.before or one.left]
