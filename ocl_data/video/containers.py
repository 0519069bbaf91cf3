"""The little that must be known of container formats, beyond what FFmpeg's demuxers tell."""

from ocl_data.storage.on_disk import Data
from ocl_data.types import Bytes

TS_STRIDES = (188, 192)  # Of an MPEG transport stream, and of a camcorder's, which adds a time.
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip", b"sidx", b"uuid")
_MATROSKA = b"\x1a\x45\xdf\xa3"


def _matroska_element(head: bytes, at: int) -> tuple[int, int | None]:
    """Where the content of an element with a four-byte id begins, and its size if it has one."""
    width = 9 - head[at + 4].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[at + 4 : at + 4 + width], "big") & unknown
    return at + 4 + width, None if size == unknown else size


def declared_size(data: Data) -> int:
    """The least size that an MP4, Matroska, AVI or GIF file gives itself. 0 if it gives none.

    Demuxers end without an error where such a file is cut.
    """
    head = bytes(data[:256])
    if head[:4] == b"RIFF":
        size = int.from_bytes(head[4:8], "little")
        return size + 8 if size < 0x7FFFFFFF else 0
    if head[:4] == _MATROSKA and len(head) == 256:
        start, header = _matroska_element(head, 0)
        if header is None or start + header > 200:
            return 0
        start, segment = _matroska_element(head, start + header)
        return start + segment if segment else 0
    if head[:4] == b"GIF8":  # It has no size, but a last byte.
        return len(data) + (not bytes(data[-64:]).rstrip(b"\0\r\n ").endswith(b";"))
    at = 0
    while (box := bytes(data[at : at + 16]))[4:8] in _MP4_BOXES:
        size = int.from_bytes(box[8:16] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        if size < 8:  # The box goes on to the end of the file.
            break
        at += size
    return at


def gif_pixels(data: Data) -> int:
    """The pixels of a frame, as a GIF file declares them. 0 for any other file."""
    head = bytes(data[:10])
    if head[:4] != b"GIF8":
        return 0
    return int.from_bytes(head[6:8], "little") * int.from_bytes(head[8:10], "little")


def from_transport_stream(data: Bytes, stride: int) -> bytes:
    """The video packet whose first transport packet begins `data`, without others' among them."""
    parts: list[Bytes] = []
    for at in range(0, len(data) - 187, stride):
        row = data[at : at + 188]
        if (row[1] & 0x1F, row[2]) == (data[1] & 0x1F, data[2]) and row[3] & 0x10:
            if parts and row[1] & 0x40:  # The next one begins.
                break
            parts.append(row[5 + row[4] if row[3] & 0x20 else 4 :])
    joined = b"".join(parts)
    return joined[9 + joined[8] :] if len(joined) > 8 else b""  # Past the PES header.
