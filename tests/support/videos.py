"""Video files with all kinds of settings, and their frames as plain PyAV decodes them."""

import io
import random
import struct
from fractions import Fraction

import av
import numpy as np
from PIL import Image

CONTAINERS = {
    "mp4": ("mp4", ["libx264", "libx264", "libx265", "mpeg4", "libvpx-vp9", "libsvtav1"]),
    "mov": ("mov", ["libx264", "libx265", "mjpeg"]),
    "mkv": ("matroska", ["libx264", "libx265", "mpeg4", "mpeg2video", "ffv1"]),
    "webm": ("webm", ["libvpx", "libvpx-vp9"]),
    "avi": ("avi", ["libx264", "mpeg4", "mjpeg"]),
    "ts": ("mpegts", ["libx264", "libx264", "libx265", "mpeg2video"]),
    "gif": ("gif", ["gif"]),
}
MATRICES = {  # The top left 2x2 of a display matrix, and what a player then does to T,H,W,C.
    (0, 1, -1, 0): lambda video: np.rot90(video, -1, (1, 2)),
    (-1, 0, 0, -1): lambda video: np.rot90(video, 2, (1, 2)),
    (0, -1, 1, 0): lambda video: np.rot90(video, 1, (1, 2)),
    (-1, 0, 0, 1): lambda video: video[:, :, ::-1],
    (0, 1, 1, 0): lambda video: video.swapaxes(1, 2),
}


def moving(count, height=48, width=64, seed=0):
    """Frames that pan over a smooth picture, each unlike all others."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8 + count // 4, 3), np.uint8)
    wide = np.array(
        Image.fromarray(coarse).resize((width + 2 * count, height), Image.Resampling.BICUBIC)
    )
    return np.stack([wide[:, 2 * n : 2 * n + width] for n in range(count)])


def encode(
    frames,
    extension="mp4",
    codec="libx264",
    keyint=8,
    b_frames=2,
    more="",
    pix_fmt=None,
    times=None,
    sound=False,
    options=None,
    **colours,
):
    shared = f"keyint={keyint}:bframes={b_frames}:b-adapt=0:scenecut=0{more}"
    own = {
        "libx264": {"x264-params": shared},
        "libx265": {
            "x265-params": f"{shared}:log-level=none:pools=none:frame-threads=1",
            "preset": "ultrafast",
        },
        "libsvtav1": {"g": str(keyint), "preset": "12", "svtav1-params": "lp=1"},
        "libvpx": {"g": str(keyint), "auto-alt-ref": "1", "lag-in-frames": "8"},
        "libvpx-vp9": {"g": str(keyint), "cpu-used": "8"},
        "mpeg4": {"g": str(keyint), "bf": str(b_frames)},
        "mpeg2video": {"g": str(keyint), "bf": str(b_frames)},
    }
    usual = {"mjpeg": "yuvj420p", "gif": "rgb8"}.get(codec, "yuv420p")
    file = io.BytesIO()
    with av.open(file, "w", CONTAINERS[extension][0], options=options) as made:
        stream = made.add_stream(codec, 25, options=own.get(codec, {}))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt, stream.codec_context.thread_count = pix_fmt or usual, 1
        for name, value in colours.items():
            setattr(stream.codec_context, name, value)
        audio = (
            made.add_stream("libopus" if extension == "webm" else "aac", 48000) if sound else None
        )
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = (
                int(number if times is None else times[number]),
                Fraction(1, 25),
            )
            made.mux(stream.encode(frame))
            if audio:
                noise = np.random.default_rng(number).normal(0, 0.1, (1, 1920)).astype(np.float32)
                piece = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
                piece.sample_rate, piece.pts = 48000, 1920 * number
                made.mux(audio.encode(piece))
        for one in made.streams:
            made.mux(one.encode())
    return file.getvalue()


def with_matrix(mp4, corner):
    a, b, c, d = corner
    at = mp4.index(b"tkhd") + 44
    return (
        mp4[:at]
        + struct.pack(">9i", *(n << 16 for n in (a, b, 0, c, d, 0, 0, 0)), 1 << 30)
        + mp4[at + 36 :]
    )


def played(data):
    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def drawn(seed):
    """A file with random settings: its extension, bytes and upright frames, and the settings."""
    rng = random.Random(seed)
    extension = rng.choice([*CONTAINERS, "mp4", "mp4", "ts"])
    codec, count = rng.choice(CONTAINERS[extension][1]), rng.choice([1, 2, 13, 24, 31, 40])
    frames = moving(count, rng.choice([64, 68, 72]), rng.choice([64, 70, 96]), seed)
    settings = {"keyint": rng.choice([1, 5, 8, 12, 250]), "b_frames": rng.choice([0, 1, 3])}
    if codec == "libx265" and count <= 2:  # Its decoding times would be uninitialised memory.
        settings["b_frames"] = 0
    settings["sound"] = extension != "gif" and rng.random() < 0.3
    if codec in ("libx264", "libx265"):
        special = (
            [":intra-refresh=1:ref=1", ":interlaced=1"]
            if codec == "libx264"
            else [":temporal-layers=2"]
        )
        settings["more"] = rng.choice(["", ":open-gop=1", ":open-gop=1", ":open-gop=0", *special])
        settings["pix_fmt"] = rng.choice(["yuv420p", "yuv420p", "yuv420p10le", "yuv444p"])
    if codec != "gif":
        settings |= (
            rng.choice([{}, {}, {"color_range": 2}, {"colorspace": 1, "color_range": 1}])
            if codec != "mjpeg"
            else {}
        )
    start = rng.choice(
        [0, 0, 50, -3 if extension in ("mp4", "mov") and count > 4 else 0]
    )  # An edit list.
    times = start + np.cumsum(
        [0, *(rng.choice([1, 1, 1, 4]) if seed % 3 else 1 for _ in frames[1:])]
    )
    if extension == "mp4" and not start and rng.random() < 0.3:
        settings["options"] = {"movflags": "frag_keyframe+empty_moov"}
    data, upright = encode(frames, extension, codec, times=times, **settings), np.asarray
    if extension in ("mp4", "mov") and rng.random() < 0.4:
        settings["matrix"] = corner = rng.choice(list(MATRICES))
        data, upright = with_matrix(data, corner), MATRICES[corner]
    if extension == "ts":
        settings["edit"] = edit = rng.choice(["none", "joined", "begins late", "ends early"])
        rows = len(data) // 188
        if edit == "joined":
            data += encode(
                frames[::-1], extension, codec, **{k: v for k, v in settings.items() if k != "edit"}
            )
        elif (
            edit == "begins late"
            and count > 2 * settings["keyint"]
            and "refresh" not in settings.get("more", "")
        ):
            data = data[: 3 * 188] + data[rows // 4 * 188 :]
        elif edit == "ends early" and count > 2:
            data = data[: rows * 3 // 4 * 188]
    return (
        extension,
        data,
        upright(played(data)),
        {"codec": codec, "start": start, "count": count, **settings},
    )
