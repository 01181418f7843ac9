"""_core.pyi, which mypy goes by, against the extension module."""

import ast
import enum
import re
from pathlib import Path

from vrampool import _core

STUB = ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text())
ONLY_FOR_TESTS = {"simulator"}
PLAIN_TYPES = {"None", "bool", "bytes", "float", "int", "str"}


def plain(annotation):
    """nanobind spells other types in its own way."""
    words = set(ast.unparse(annotation).split(" | ")) if annotation else {"self"}
    return sorted(words) if words <= PLAIN_TYPES else None


def shape_of(function):
    """Each parameter's keyword and type, the number of defaults, and the result's type."""
    arguments = function.args
    parameters = [(None, one) for one in arguments.posonlyargs] + [(one.arg, one) for one in arguments.args]
    named = [(keyword, plain(one.annotation)) for keyword, one in parameters if one.arg != "self"]
    return named, len(arguments.defaults), plain(function.returns)


def faults_in(stub, native, path):
    declared = {}
    for node in stub.body:
        targets = [getattr(node, "target", None), *getattr(node, "targets", [])]
        names = [getattr(node, "name", None), *(target.id for target in targets if target)]
        declared |= {name: node for name in names if name}
    members = native.__members__ if isinstance(native, enum.EnumMeta) else vars(native)
    for name in {*declared, *members} - ONLY_FOR_TESTS:
        if name in declared and isinstance(declared[name], ast.ClassDef) and name in members:
            yield from faults_in(declared[name], members[name], f"{path}.{name}")
        elif name in declared and hasattr(members.get(name), "__nb_signature__"):
            signature = re.sub(r"\\=?\d+", "0", members[name].__nb_signature__[0][0])
            if shape_of(declared[name]) != shape_of(ast.parse(f"{signature}: ...").body[0]):
                yield f"{path}.{name} is {signature}"
        elif not name.startswith("__") and (name in declared) != (name in members):
            yield f"{path}.{name} is only in the {'stub' if name in declared else 'module'}"


def test_it_has_the_same_names_parameters_and_plain_types():
    assert sorted(faults_in(STUB, _core, "_core")) == []
