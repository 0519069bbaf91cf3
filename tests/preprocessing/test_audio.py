import librosa
import numpy as np
import pytest
import soundfile
import tokenizers
import torch

from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import WebdatasetDataModule
from tests.support.data import assert_same


def test_from_ogg_and_text_to_bucketed_features_and_ids(shared, tmp_path):
    folder = shared / "audio/ljspeech"
    texts = {
        line.split("|")[0]: line.split("|")[1]
        for line in T.Pipe.from_lines(folder / "metadata.csv")
    }
    clips = {path.stem: path for path in sorted(shared.glob("audio/**/*.ogg"))}
    texts = {key: texts.get(key, "ohne Abschrift – ü") for key in clips}  # noqa: RUF001
    write_shards(
        ({"__key__": k, "audio.ogg": p.read_bytes(), "text": texts[k]} for k, p in clips.items()),
        tmp_path / "s",
    )
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts.values(), vocab_size=300, show_progress=False)
    bpe.save(str(tmp_path / "bpe.json"))
    evaluation = {
        "1": T.Map(P.DecodeAudio(sample_rate=16000), ["audio"], False),
        "3": T.SimpleTransform(
            {"audio": P.LogMel(), "text": P.Tokenize(tmp_path / "bpe.json")}, False
        ),
        "4": T.Map(lambda s: s | {"frames": len(s["audio"]), "tokens": len(s["text"])}, [], False),
        "5": T.Bucket("audio", budget=1700),
    }
    training = evaluation | {"2": T.SimpleTransform({"audio": P.SpeedPerturb([0.9, 1.1])}, False)}
    made = WebdatasetDataModule(
        tmp_path / "s", tmp_path / "s", None, 8, None, training, evaluation, 1, use_autopadding=True
    )
    batches, frames = list(made.val_dataloader()), {}
    assert sorted(batch["batch_size"] for batch in batches) == [1, 1, 3]
    assert_same(list(made.val_dataloader()), batches)
    for batch in batches:
        for row, key in enumerate(batch["__key__"]):
            audio = librosa.load(clips[key], sr=16000)[0]
            power = librosa.feature.melspectrogram(
                y=audio, sr=16000, n_fft=400, hop_length=160, n_mels=80
            )
            frames[key] = int(batch["frames"][row])
            got = batch["audio"][row, : frames[key]].exp().numpy().T
            np.testing.assert_allclose(
                got[:, :-1], power[:, : frames[key] - 1], rtol=2e-3, atol=1e-8
            )
            assert bpe.decode(batch["text"][row, : batch["tokens"][row]].tolist()) == texts[key]
    for batch in made.train_dataloader():
        for key, count in zip(batch["__key__"], batch["frames"].tolist(), strict=True):
            assert abs(frames[key] / count - 1) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("extension", ["wav", "flac"])
def test_lossless_formats_are_mixed_down_exactly(tmp_path, extension):
    stereo = np.random.default_rng(0).integers(-999, 999, (400, 2)).astype(np.int16)
    soundfile.write(tmp_path / f"a.{extension}", stereo, 8000)
    made = P.DecodeAudio()({f"audio.{extension}": (tmp_path / f"a.{extension}").read_bytes()})
    assert_same(made, {"audio": (stereo / 32768).mean(1).astype(np.float32), "sample_rate": 8000})
    assert P.LogMel(8000, 64, 32, 8)(made["audio"]).shape == torch.Size([13, 8])


def test_a_sentencepiece_model():
    model = tokenizers.SentencePieceUnigramTokenizer()
    model.train_from_iterator(["a cat sat on a mat"] * 9, vocab_size=20, show_progress=False)
    assert model.decode(P.Tokenize(model)("a mat").tolist()) == "a mat"
