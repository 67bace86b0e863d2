"""Show generated constructors in the reference, which is otherwise read from the source alone."""

import inspect

import griffe

import treemod as tm


class Constructors(griffe.Extension):
    def on_class(self, *, cls, **_):
        if not cls.path.startswith("treemod.") or "__init__" in cls.members:
            return
        real = griffe.dynamic_import(cls.path)
        inherited = cls.inherited_members.get("__init__")
        if not issubclass(real, tm.Module):
            return
        if "__init__" not in vars(real):
            described = inherited.final_target.parameters
        else:
            parameters = inspect.signature(real.__init__).parameters.values()
            described = griffe.Parameters(*(describe(cls, each) for each in parameters))
        cls.set_member("__init__", griffe.Function("__init__", parameters=described))


def describe(cls, parameter):
    field = cls.all_members.get(parameter.name)
    return griffe.Parameter(
        parameter.name,
        annotation=getattr(field, "annotation", None),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )
