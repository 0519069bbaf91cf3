"""A dataset's raw files: found where the user put them, or else downloaded."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ocl_data.convert.files import Files, unpack, wrong_format
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.errors import ConfigError, DataError, NotFoundError, StorageError
from ocl_data.storage import Store, download, urls

T = TypeVar("T")
log = logging.getLogger(__name__)
FETCH_ERRORS = DataError, NotFoundError, StorageError


@dataclass(frozen=True)
class Download:
    """One published file.

    Attributes:
        url: Its official address.
        size: In bytes, if published.
        checksum: `sha256:...` or `md5:...`, if published.
        provides: A path inside the archive. Where it exists, the archive counts as unpacked.
        into: The subfolder to unpack into, for an archive without a top folder of its own.
        official: False for a size and checksum from third parties. A download that differs from
            them is refused too, but kept, since the record may be what is wrong.
        optional: The dataset can be converted without it.
        keep: For a gzipped tar, patterns of the files to unpack.
        login: Where to get a file that cannot be fetched without an account.
        by_hand: Where to get a file that needs no account, but that a program cannot fetch.
        copies: Further addresses, tried in turn if `url` fails. They need an official checksum.
        alternatives: Other published files, of which any one will do in its place.
    """

    url: str
    size: int | None = None
    checksum: str | None = None
    provides: str = ""
    into: str = ""
    official: bool = True
    optional: bool = False
    keep: tuple[str, ...] = ("*",)
    login: str = ""
    by_hand: str = ""
    copies: tuple[str, ...] = ()
    alternatives: tuple["Download", ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.copies, str):
            object.__setattr__(self, "copies", (self.copies,))
        if self.copies and not (self.checksum and self.official):
            raise ConfigError(f"{self.name} has `copies`, so it needs an official `checksum`.")

    @property
    def name(self) -> str:
        return urls.name(self.url)

    @property
    def manual(self) -> bool:
        """Whether the user has to fetch it."""
        return bool(self.login or self.by_hand)


@dataclass(frozen=True)
class Raw:
    """The raw folder of one dataset, and whether and from where missing files are fetched."""

    root: Path
    mirror: str | None = field(default=None, repr=False)  # A URL may hold a secret.
    may_download: bool = True
    partial: bool = False
    store: Store = field(default_factory=Store)
    given: str | None = field(default=None, repr=False)  # `--raw` as typed: a URL or a pattern.
    choices: Mapping[str, str] = field(default_factory=dict)  # `--exif` and `--mask-values`.
    official: bool = False  # A whole published dataset, whose files need no second look.
    found: dict[str, Any] = field(default_factory=dict)  # For a source to keep what it has read.
    _checked: set[Path] = field(default_factory=set)
    failed: dict[str, str] = field(default_factory=dict, repr=False)  # Why each address failed.

    @property
    def online(self) -> bool:
        """Whether missing files are downloaded. For an excerpt, that needs a mirror."""
        return self.may_download and (self.mirror is not None or not self.partial)

    @property
    def exif(self) -> str | None:
        """For `read_picture`. Published datasets are used as their pixels are stored."""
        return self.choices.get("exif", "ignore" if self.official else None)

    def mask_reader(self, files: Files, paths: Sequence[str]) -> MaskReader:
        """For the masks of one field, which are all of `paths`."""
        values = self.choices.get("mask_values", "ids" if self.official else None)
        return MaskReader.of(files, paths, self.exif, values)

    def url(self, official: str) -> str:
        if self.mirror is None:
            return official
        return urls.join(urls.normalise(self.mirror), urlsplit(official).path.lstrip("/"))

    def addresses(self, file: Download) -> list[str]:
        """In the order in which they are tried. With a mirror, no other host is contacted."""
        return [file.url, *file.copies] if self.mirror is None else [self.url(file.url)]

    def unpacked(self, file: Download) -> Path | None:
        stem = file.name.partition(".")[0]
        places = (self.root / file.into, self.root / stem) if file.provides else ()
        return next((place for place in places if (place / file.provides).exists()), None)

    def packed(self, file: Download) -> Path | None:
        published_in = urls.name(urls.parent(file.url))
        places = self.root / file.name, self.root / published_in / file.name
        return next((place for place in places if place.is_file()), None)

    def chosen(self, file: Download) -> Download:
        """The first of a file and its alternatives that is here. If none is, the file."""
        here = (one for one in (file, *file.alternatives) if self.unpacked(one) or self.packed(one))
        return next(here, file)

    def has(self, file: Download) -> bool:
        file = self.chosen(file)
        return bool(self.unpacked(file) or self.packed(file))

    def missing(self, files: Iterable[Download]) -> list[Download]:
        """What to fetch. Optional files are left out if the user has unpacked any archive."""
        wanted = list(dict.fromkeys(files))
        extras = self.online and not any(map(self.unpacked, wanted))
        absent = (file for file in wanted if not self.has(file))
        return [file for file in absent if not file.optional or (extras and not file.manual)]

    def fetch(self, files: Iterable[Download]) -> None:
        wanted = list({file.url: file for file in files}.values())
        if blocked := [file for file in wanted if file.manual or not self.online]:
            raise self.absent(*blocked)
        sizes = {file: self._size(file) for file in wanted}
        begun = sum(download.bytes_begun(self.root / file.name) for file in wanted)
        download.check_free_disk(self.root, sum(filter(None, sizes.values())) - begun)
        for file in (file for file, size in sizes.items() if size is not None):
            self._in_turn(file, functools.partial(self._download, file))

    def _in_turn(self, file: Download, action: Callable[[str], T]) -> T:
        """Run `action` on the first of a file's addresses for which it works."""
        addresses = self.addresses(file)
        for url in (url for url in addresses if url not in self.failed):
            try:
                return action(url)
            except FETCH_ERRORS as error:
                self.failed[url] = str(error)
                if url != addresses[-1]:
                    log.warning("Trying the next address of %s. %s", file.name, error)
        remedy = (
            f"Run again later, name another host with --mirror, or get {file.name} elsewhere and "
            f"save it as {self.root / file.name}."
        )
        raise StorageError("\n".join([*(self.failed[url] for url in addresses), remedy]))

    def _download(self, file: Download, url: str) -> None:
        log.info("Downloading %s", urls.redact(url))
        path, mismatch = self.root / file.name, functools.partial(self._download_mismatch, file)
        size = file.size if file.official and not self.partial else None
        download.download(self.store, url, path, mismatch, size)
        if file.official:
            self._checked.add(path)

    def _size(self, file: Download) -> int | None:
        """None for an optional file that the server does not have."""
        if file.size is not None and not self.partial:
            return file.size
        try:
            return self._in_turn(file, functools.partial(download.probe, self.store))[0] or 0
        except StorageError as error:
            if not file.optional:
                raise
            log.warning("Going without the optional %s: %s", file.name, error)
            return None

    def _download_mismatch(self, file: Download, path: Path) -> str | None:
        """Without an official checksum, check the format: an error page may have status 200."""
        if not file.official or self.partial:
            return wrong_format(path, file.name)
        found = None if file.checksum else wrong_format(path, file.name)
        return found or download.mismatch(path, file.size, file.checksum)

    def absent(self, *files: Download) -> NotFoundError:
        """The error for missing files, with a line for each."""
        return NotFoundError("\n".join(map(self._absence, files)))

    def _absence(self, file: Download) -> str:
        unpacked = f" nor {Path(file.into, file.provides)}" if file.provides else ""
        why = "It needs a login" if file.login else "It must be downloaded by hand"
        remedy = (
            f"{why}: get it at {file.login or file.by_hand} and save it as {self.root / file.name}"
            if file.manual
            else f"Put it there from {file.url}, run without --no-download and --partial, or "
            "choose other --splits"
        )
        word = "neither" if unpacked else "no"
        others = [one.name for one in file.alternatives]
        others += [f"{one.provides}/" for one in file.alternatives if one.provides]
        instead = f" These will do too: {', '.join(others)}." if others else ""
        return f"{self.root} has {word} {file.name}{unpacked}. {remedy}.{instead}"

    def path(self, file: Download) -> Path:
        """The file itself, checked against its published size and checksum."""
        if (path := self.packed(file)) is None:
            raise self.absent(file)
        is_settled = self.partial or path in self._checked
        if not is_settled and (found := download.mismatch(path, file.size, file.checksum)):
            record = "" if file.official else ", as third parties recorded it"
            raise DataError(
                f"{path} is not the published file{record}: {found}. Delete it to fetch it again, "
                "or pass --partial to convert it as it is."
            )
        self._checked.add(path)
        return path

    def open(self, file: Download) -> Files:
        """The contents of an archive, whether it is unpacked or not."""
        if folder := self.unpacked(file):
            return Files(folder)
        path = self.path(file)
        return Files(unpack(path, file.keep) if path.name.endswith((".tgz", ".gz")) else path)

    def expect(self, count: int, official: int, where: str) -> None:
        if count != official and not self.partial:
            raise DataError(
                f"{where} has {count:,} samples, and the published data has {official:,}. Delete "
                "the raw files and run again to fetch them anew, or pass --partial for an excerpt."
            )
