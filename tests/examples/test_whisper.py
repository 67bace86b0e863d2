"""The Whisper example, with no download. tests/pretrained compares it with transformers."""

import jax
import numpy as np
import pytest
import soundfile

from examples import whisper

CONFIG = {
    "d_model": 8,
    "num_mel_bins": 4,
    "vocab_size": 16,
    "max_source_positions": 5,
    "max_target_positions": 12,
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")},
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    "suppress_tokens": [10, 11, 12, 13, 14, 15],
    "begin_suppress_tokens": [0, 1, 2],
    "decoder_start_token_id": 10,
    "no_timestamps_token_id": 11,
    "eos_token_id": 15,
    "lang_to_id": {"<|en|>": 12, "<|de|>": 13},
    "task_to_id": {"transcribe": 14},
}


def tone(hertz, rate, seconds=0.25):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "subtype"),
    [(16_000, "PCM_16"), (44_100, "PCM_24"), (48_000, "FLOAT"), (8_000, "PCM_U8"), (8_000, "ULAW")],
)
def test_a_stereo_file_is_mixed_and_resampled(tmp_path, rate, subtype):
    high = tone(11_000, rate) if rate > 22_000 else 0  # it must not fold back into what is heard
    channels = np.stack([tone(440, rate) + high, tone(700, rate)], 1)
    soundfile.write(tmp_path / "sound.wav", channels, rate, subtype)
    samples = whisper.read_audio(tmp_path / "sound.wav")
    expected = (tone(440, 16_000) + tone(700, 16_000)) / 2
    assert samples.shape == expected.shape
    np.testing.assert_allclose(samples[50:-50], expected[50:-50], atol=0.02)


@pytest.mark.slow
def test_every_piece_of_a_long_file_gets_the_tokens_of_a_full_pass(tmp_path):
    model = whisper.Whisper(CONFIG).init(0).map(lambda w: 3 * w, "**.kernel")
    samples = np.concatenate([tone(hertz, 16_000, 0.1) for hertz in (100, 6000, 900)])[:-500]
    soundfile.write(tmp_path / "long.wav", samples, 16_000, "FLOAT")
    with pytest.warns(UserWarning, match="ran out of room"):  # this model never ends a text
        pieces = list(whisper.transcribe_file(model, CONFIG, tmp_path / "long.wav", "de"))
    assert len(set(map(tuple, pieces))) == 3

    spectra = np.stack([whisper.log_mel(x, CONFIG) for x in np.split(samples, [1600, 3200])])
    ids = np.array([[10, 13, 14, 11, *piece] for piece in pieces])
    logits = np.array(jax.jit(model)(spectra, ids))[:, 3:-1, :10]
    logits[:, 0, :3] = -np.inf
    assert logits.argmax(-1).tolist() == pieces
    with pytest.raises(ValueError, match="no language 'german'"):
        whisper.transcribe(model, CONFIG, spectra, "german")


@pytest.mark.parametrize("name", ["missing.wav", "text.wav", "empty.wav"])
def test_a_bad_file_is_refused_before_any_download(tmp_path, capsys, name):
    (tmp_path / "text.wav").write_text("no sound")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16_000)
    with pytest.raises(SystemExit):
        whisper.main([str(tmp_path / name), "--model", str(tmp_path)])
    assert name in capsys.readouterr().err
