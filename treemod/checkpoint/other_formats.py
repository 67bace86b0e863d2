"""What to say of a file that is not safetensors."""

from pathlib import Path

SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".npz")

_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def guess_format(path: Path, start: bytes) -> str:
    """Sentences, with a leading space, on a file that starts with these bytes; empty if unknown."""
    if start.startswith(b"version https://git-lfs"):
        return " It looks like a Git LFS pointer. Fetch the weights with `git lfs pull`."
    if start.startswith(b"PK\x03\x04"):
        return f" It looks like a zip archive. {how_to_load(path)}"
    if start.startswith(_PICKLES):
        return f" It looks like a pickle, which is never loaded by treemod. {how_to_load(path)}"
    return ""


def how_to_load(*files: Path) -> str:
    """The line that loads a file of NumPy's or PyTorch's, or the shards of one."""
    names = [str(file) for file in files]
    if [file.suffix for file in files] == [".npz"]:
        return f"Have NumPy read it:\n    tm.load(model, numpy.load({names[0]!r}))"
    read = "torch.load({}, map_location='cpu', weights_only=True)"
    source = f"{{k: v for file in {names} for k, v in {read.format('file')}.items()}}"
    if len(names) == 1:
        source = read.format(repr(names[0]))
    if [file.stem for file in files] == ["adapter_model"]:  # a mapping would lose PEFT's config
        converted = str(files[0].with_suffix(".safetensors"))
        line = f"safetensors.torch.save_file({source}, {converted!r})"
        return f"If PEFT saved it, convert it, and then load the folder:\n    {line}"
    line = f"tm.load(model, {source}, **tm.from_torch(model))"
    return f"If PyTorch saved it, have PyTorch read it:\n    {line}"
