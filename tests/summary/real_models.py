"""Models of real sizes. `python -m tests.summary.real_models` rewrites their golden files."""

import functools
import pathlib

from examples import gpt2, quickstart, resnet
from tests.summary.llama import Llama
from tests.summary.models import shape

MODELS = {
    "cnn": (quickstart.CNN, shape(64, 8, 8, 1)),
    "resnet50": (resnet.ResNet, resnet.IMAGES),
    "gpt2": (gpt2.GPT2, shape(1, 128, dtype="int32")),
    "llama2_7b": (Llama, shape(1, 2048, dtype="int32")),
}


@functools.cache
def summary_of(name, flops):
    model, inputs = MODELS[name]
    return model().tabulate(inputs, flops=flops)


def golden_file(name, flops):
    return pathlib.Path(__file__).parent / "golden" / f"{name}{'_flops' if flops else ''}.txt"


if __name__ == "__main__":
    for name in MODELS:
        for flops in (False, True):
            golden_file(name, flops).write_text(summary_of(name, flops) + "\n", encoding="utf-8")
