"""Whisper against Hugging Face transformers on PyTorch."""

import numpy as np
import pytest
import scipy.signal

pytestmark = pytest.mark.pretrained

FORMANTS = {"a": (730, 1090, 2440), "i": (270, 2290, 3010), "u": (300, 870, 2240)}


def sung(vowels, pitch):
    """A buzz through the resonances of each vowel in turn, with pauses between."""
    time, sounds = np.arange(6400) / 16_000, []
    for vowel in vowels:
        sound = scipy.signal.sawtooth(2 * np.pi * pitch * time * (1 - time / 3))
        for hertz in FORMANTS[vowel]:
            pole = 0.98 * np.exp(2j * np.pi * hertz / 16_000)
            sound = scipy.signal.lfilter([1], [1, -2 * pole.real, abs(pole) ** 2], sound)
        sounds += [0.5 * sound / abs(sound).max() * np.hanning(len(time)), np.zeros(2400)]
    return np.concatenate(sounds).astype("float32")


def test_spectra_languages_and_greedy_tokens(torch, transformers):
    from examples import whisper

    folder = whisper.fetch("openai/whisper-tiny")
    model, config = whisper.pretrained(folder), whisper.read_config(folder)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    sounds = [sung("aiuaiu", 120), sung("iau", 200)]

    spectra = np.stack([whisper.log_mel(sound, config) for sound in sounds])
    extract = transformers.WhisperFeatureExtractor()
    features = extract(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    np.testing.assert_allclose(spectra, features.mT, atol=1e-3)

    options = {"task": "transcribe", "max_new_tokens": 16, "return_dict_in_generate": True}
    expected = theirs.generate(features, **options).sequences[:, whisper.PROMPT_LENGTH :].numpy()
    tokens, lengths = map(np.asarray, whisper.transcribe(model, config, spectra, count=16))
    print(whisper.read_tokenizer(folder).decode_batch(tokens.tolist()), lengths, tokens)
    np.testing.assert_array_equal(tokens[:, : lengths.max()], expected)
    assert len(np.unique(tokens)) > 4 and lengths.min() < 16  # with a row that has stopped
