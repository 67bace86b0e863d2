"""Port Whisper from transformers, and transcribe a recording with a cache for cross-attention.

    python examples/whisper.py RECORDING [--model NAME_OR_FOLDER] [--language CODE]

The weights are OpenAI's Whisper (Radford et al., 2022). It hears 30 seconds at a time, so a longer
recording is cut into pieces, and a word that spans a cut may be misheard.
"""

import argparse
import functools
import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
import soundfile

import treemod as tm

RATE, WINDOW, HOP = 16_000, 400, 160  # samples in a second, in a spectrum, and between spectra
PROMPT_LENGTH = 4  # the tokens for the start, the language, the task, and "no timestamps"

gelu = functools.partial(jax.nn.gelu, approximate=False)


def attention(width, heads, **options):
    layer = tm.nn.MultiHeadAttention(width, heads, features_in=width, **options)
    return layer.replace(key=tm.nn.Linear(width, features_in=width, use_bias=False))


class Block(tm.Module):
    def __init__(self, config, side):
        width, heads = config["d_model"], config[f"{side}_attention_heads"]
        self.self_attn_layer_norm = tm.nn.LayerNorm(width, epsilon=1e-5)
        self.self_attn = attention(width, heads, causal=side == "decoder")
        self.encoder_attn = None
        if side == "decoder":
            self.encoder_attn_layer_norm = tm.nn.LayerNorm(width, epsilon=1e-5)
            self.encoder_attn = attention(width, heads, cross=True)
        self.final_layer_norm = tm.nn.LayerNorm(width, epsilon=1e-5)
        self.fc1 = tm.nn.Linear(config[f"{side}_ffn_dim"], features_in=width)
        self.fc2 = tm.nn.Linear(width, features_in=config[f"{side}_ffn_dim"])

    def __call__(self, x, audio=None):
        x += self.self_attn(self.self_attn_layer_norm(x))
        if self.encoder_attn is not None:  # without `audio`, it reads its cache
            x += self.encoder_attn(self.encoder_attn_layer_norm(x), audio)
        return x + self.fc2(gelu(self.fc1(self.final_layer_norm(x))))


class Encoder(tm.Module):
    """Takes spectra, with the axes (batch, time, bins). Gives a vector for every two of them."""

    def __init__(self, config):
        width = config["d_model"]
        self.conv1 = tm.nn.Conv(width, (3,), padding=1, features_in=config["num_mel_bins"])
        self.conv2 = tm.nn.Conv(width, (3,), strides=2, padding=1, features_in=width)
        self.embed_positions = tm.nn.Embed(config["max_source_positions"], width)
        self.layers = [Block(config, "encoder") for _ in range(config["encoder_layers"])]
        self.layer_norm = tm.nn.LayerNorm(width, epsilon=1e-5)

    def __call__(self, spectra):
        x = gelu(self.conv2(gelu(self.conv1(spectra))))
        x += self.embed_positions(jnp.arange(x.shape[1])[None])
        for block in self.layers:
            x = block(x)
        return self.layer_norm(x)


class Decoder(tm.Module):
    """Takes ids, and the encoder's output unless its caches hold that. Gives logits."""

    def __init__(self, config):
        width = config["d_model"]
        self.embed_tokens = tm.nn.Embed(config["vocab_size"], width)
        self.embed_positions = tm.nn.Embed(config["max_target_positions"], width)
        self.layers = [Block(config, "decoder") for _ in range(config["decoder_layers"])]
        self.layer_norm = tm.nn.LayerNorm(width, epsilon=1e-5)
        self.never, self.never_first = config["suppress_tokens"], config["begin_suppress_tokens"]

    def positions(self, ids):
        cached = self.layers[0].self_attn.cache_lengths
        return jnp.arange(ids.shape[1])[None] + (0 if cached is None else cached[:, None])

    def __call__(self, ids, audio=None):
        x = self.embed_tokens(ids) + self.embed_positions(self.positions(ids))
        for block in self.layers:
            x = block(x, audio)
        return self.embed_tokens.attend(self.layer_norm(x))

    def allowed_logits(self, ids):
        """The logits, with -inf for symbols that are not speech, and for an empty start."""
        is_first = self.positions(ids)[..., None] == PROMPT_LENGTH - 1
        tokens = np.arange(self.embed_tokens.num_embeddings)[None, None]
        is_barred = np.isin(tokens, self.never) | (is_first & np.isin(tokens, self.never_first))
        return jnp.where(is_barred, -jnp.inf, self(ids))


class Whisper(tm.Module):
    def __init__(self, config):
        self.encoder, self.decoder = Encoder(config), Decoder(config)

    def __call__(self, spectra, ids):
        return self.decoder(ids, self.encoder(spectra))


OUR_NAMES = {".q_proj": ".query", ".k_proj": ".key", ".v_proj": ".value", ".out_proj": ".out"}


def rename(name):
    for theirs, ours in OUR_NAMES.items():
        name = name.replace(theirs, ours)
    return name.removeprefix("model.")


def read_config(folder):
    files = "config.json", "generation_config.json"
    sizes, tokens = (json.loads((folder / file).read_bytes()) for file in files)
    if "lang_to_id" not in tokens:
        raise ValueError("This example needs a multilingual Whisper, such as openai/whisper-tiny.")
    return sizes | tokens


def pretrained(folder):
    """The model in a Hugging Face folder, ready to predict."""
    model = Whisper(read_config(folder)).to("meta").init(0)  # only shapes so far
    return tm.load(model, folder, **tm.from_torch(model, rename=rename)).eval()


def read_audio(file):
    """A recording in one channel, at Whisper's rate."""
    samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return scipy.signal.resample_poly(samples.mean(1), RATE, rate)


def mel_filters(bins):
    """Triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / growth, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners], 1)


def log_mel(samples, config):
    """The spectra of at most 30 seconds, filled up with silence."""
    frames = 2 * config["max_source_positions"]
    samples = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), WINDOW // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP][:frames]
    power = np.abs(np.fft.rfft(windows * scipy.signal.get_window("hann", WINDOW))) ** 2
    levels = np.log10(np.maximum(power @ mel_filters(config["num_mel_bins"]), 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)


@jax.jit
def listen(model, spectra, start):
    """The logits of the language, and the cross caches, which one call with the audio fills."""
    logits, model = model.apply(spectra, start)
    return logits[:, 0], model.decoder.caches()


def transcribe(model, config, spectra, language=None, count=None):
    """The tokens for a batch of spectra, and their numbers, as `tm.generate` gives them."""
    batch, languages = len(spectra), config["lang_to_id"]
    if language is not None:
        if (name := f"<|{language}|>") not in languages:
            raise ValueError(f"Whisper has no language {language!r}. Give a code, such as 'en'.")
        languages = {name: languages[name]}
    cross = model.at["**.encoder_attn"]
    model = cross.apply(lambda layer: layer.with_cache(batch, config["max_source_positions"]))
    start = config["decoder_start_token_id"]
    logits, caches = listen(model, spectra, np.full((batch, 1), start))

    choices = np.array([*languages.values()])
    task = config["task_to_id"]["transcribe"], config["no_timestamps_token_id"]
    ids = [[start, spoken, *task] for spoken in choices[np.asarray(logits)[:, choices].argmax(-1)]]
    count = count or config["max_target_positions"] - PROMPT_LENGTH
    decoder, end = model.decoder.merge(caches), config["eos_token_id"]
    return tm.generate(decoder, ids, count, stop=end, call_method="allowed_logits")


def transcribe_file(model, config, file, language=None):
    """Yield the tokens of each 30 seconds."""
    samples, piece = read_audio(file), 2 * config["max_source_positions"] * HOP
    for start in range(0, len(samples), piece):
        spectra = log_mel(samples[start : start + piece], config)
        (tokens,), (length,) = transcribe(model, config, spectra[None], language)
        if tokens[-1] != config["eos_token_id"]:
            warnings.warn(f"The text from {start / RATE:g} s on ran out of room.", stacklevel=2)
        yield tokens.tolist()[:length]


def fetch(model):
    """The folder of a model: the one named, or else a download from huggingface.co."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(model, allow_patterns=files))


def read_tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def main(argv=None):
    parser = argparse.ArgumentParser(description="Transcribe speech with Whisper.")
    parser.add_argument("recording", type=Path, help="a WAV, FLAC, Ogg or MP3 file")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder")
    parser.add_argument("--language", help="a code such as 'en'; by default it is detected")
    args = parser.parse_args(argv)
    try:
        with args.recording.open("rb") as file:
            if not soundfile.info(file).frames:
                parser.error(f"{args.recording} has no sound in it.")
    except (OSError, soundfile.SoundFileError) as error:
        parser.error(f"Cannot read {args.recording}: {error}")

    folder = fetch(args.model)
    model, config, tokenizer = pretrained(folder), read_config(folder), read_tokenizer(folder)
    for tokens in transcribe_file(model, config, args.recording, args.language):
        print(tokenizer.decode(tokens).strip())


if __name__ == "__main__":
    main()
