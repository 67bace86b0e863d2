"""Public names and signatures are a promise. After adding one, run this file as a script."""

import inspect
import pathlib
import re

import treemod as tm
import treemod.testing

PINNED = pathlib.Path(__file__).with_name("public_api.txt")
REFERENCE = pathlib.Path(__file__).parents[1] / "docs" / "reference.md"
NAMESPACES = [tm, tm.nn, tm.initializers, tm.metrics, treemod.testing]
EXPORTED = {
    f"{namespace.__name__}.{name}": getattr(namespace, name)
    for namespace in NAMESPACES
    for name in namespace.__all__
    if not inspect.ismodule(getattr(namespace, name))
}


def signature(f):
    """Without annotations, and with only such defaults as print alike everywhere."""

    def plain(parameter):
        default = parameter.default
        simple = default is parameter.empty or isinstance(default, int | float | str | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=default if simple else ...)

    return str(inspect.Signature(list(map(plain, inspect.signature(f).parameters.values()))))


def members(cls):
    """What a class adds to its public bases."""
    public = [base for base in cls.__mro__[1:] if any(base is v for v in EXPORTED.values())]
    inherited = {base for each in public for base in each.__mro__}
    ours = [b for b in cls.__mro__ if b not in inherited and b.__module__.startswith("treemod")]
    names = {name for base in ours for name in vars(base)}
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def lines():
    for name, value in sorted(EXPORTED.items()):
        is_class = inspect.isclass(value)
        built = is_class and inspect.isfunction(value.__init__)
        yield name + (signature(value) if built or inspect.isfunction(value) else "")
        for member in members(value) if is_class else ():
            found = getattr(value, member)
            yield f"{name}.{member}" + (signature(found) if inspect.isroutine(found) else "")


def test_names_and_signatures_are_as_pinned():
    assert list(lines()) == PINNED.read_text().splitlines()


def test_the_reference_covers_exactly_the_public_names():
    text = REFERENCE.read_text(encoding="utf-8")
    documented = re.findall(r"^(?:::: |\| `)(treemod\.[\w.]+)", text, re.MULTILINE)
    assert sorted(documented) == sorted(EXPORTED)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
