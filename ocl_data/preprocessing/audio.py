"""Sound, as mono float32 arrays. `soundfile` decodes it and `soxr` resamples it."""

import io
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ocl_data.errors import ConfigError, DataError, import_extra, require_positive
from ocl_data.steps.effect import Deterministic
from ocl_data.types import Array, Sample


class Resample(Deterministic):
    """From `source_rate` to `target_rate`, along the first axis."""

    def __init__(self, source_rate: float, target_rate: float) -> None:
        require_positive(source_rate=source_rate, target_rate=target_rate)
        self.source_rate, self.target_rate = source_rate, target_rate

    def __call__(self, audio: Array) -> Array:
        if self.source_rate == self.target_rate:
            return audio
        resample = import_extra("soxr", "audio").resample
        return np.asarray(resample(audio, self.source_rate, self.target_rate))


class DecodeAudio(Deterministic):
    """Replaces a sample's WAV, FLAC or Ogg file by its mono waveform, and adds `sample_rate`.

    Args:
        key: The field's name without the extension, so that one split may mix formats.
        sample_rate: Resample to this. By default, keep each file's own.
    """

    def __init__(self, key: str = "audio", sample_rate: int | None = None) -> None:
        import_extra("soundfile", "audio")
        self.key, self.sample_rate = key, sample_rate

    def __call__(self, sample: Sample) -> Sample:
        soundfile = import_extra("soundfile", "audio")
        named = (name for name in sample if self.key in (name, name.rpartition(".")[0]))
        files = [name for name in named if isinstance(sample[name], bytes)]
        if len(files) != 1:
            raise ConfigError(
                f"Expected one sound file called {self.key!r} among {sorted(sample)}."
            )
        try:
            file = io.BytesIO(sample[files[0]])
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.SoundFileError as error:
            raise DataError(f"Cannot decode the sound {files[0]!r}: {error}") from error
        audio = Resample(rate, self.sample_rate or rate)(channels.mean(axis=1))
        rest = {name: value for name, value in sample.items() if name != files[0]}
        return rest | {self.key: audio, "sample_rate": self.sample_rate or rate}


class SpeedPerturb:
    """Plays a waveform faster or slower, pitch included, by a random one of `factors`."""

    def __init__(self, factors: Sequence[float] = (0.9, 1.0, 1.1)) -> None:
        self.factors = factors
        self._choices = [Resample(factor, 1) for factor in factors]

    def __call__(self, audio: Array) -> Array:
        return random.choice(self._choices)(audio)


def _mel_filters(
    sample_rate: int, n_fft: int, n_mels: int, low: float, high: float
) -> torch.Tensor:
    """Triangles of equal area on Slaney's scale: linear to 1 kHz, logarithmic above."""
    step = np.log(6.4) / 27

    def mel(hertz: float) -> float:
        return hertz * 3 / 200 if hertz < 1000 else 15 + float(np.log(hertz / 1000) / step)

    mels = np.linspace(mel(low), mel(high), n_mels + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    bins = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    filters = [np.interp(bins, points, [0, 2 / (points[2] - points[0]), 0]) for points in triangles]
    return torch.from_numpy(np.stack(filters, axis=1).astype(np.float32))


class LogMel(Deterministic):
    """A waveform to float32 frames,n_mels: the natural logarithm of its mel power, from 1e-10 up.

    Frames are centred and Hann-windowed, and the filters are librosa's default ones.
    """

    def __init__(
        self,
        sample_rate: int = 16000,
        n_fft: int = 400,
        hop_length: int = 160,
        n_mels: int = 80,
        f_min: float = 0.0,
        f_max: float | None = None,
    ) -> None:
        require_positive(sample_rate=sample_rate, n_fft=n_fft, hop_length=hop_length, n_mels=n_mels)
        self.n_fft, self.hop_length = n_fft, hop_length
        self.sample_rate, self.n_mels, self.f_min, self.f_max = sample_rate, n_mels, f_min, f_max
        self._filters = _mel_filters(sample_rate, n_fft, n_mels, f_min, f_max or sample_rate / 2)

    def __call__(self, audio: Any) -> torch.Tensor:
        waveform = torch.as_tensor(audio, dtype=torch.float32)
        window = torch.hann_window(self.n_fft, device=waveform.device)
        spectrum = torch.stft(
            waveform,
            self.n_fft,
            self.hop_length,
            window=window,
            pad_mode="constant",
            return_complex=True,
        )
        power = spectrum.abs().square().mT @ self._filters.to(waveform.device)
        return power.clamp(min=1e-10).log()
