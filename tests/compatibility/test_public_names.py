"""What is public is promised for ever. public_names.txt may gain lines and optional arguments, and lose nothing."""

import importlib
import inspect
from pathlib import Path

_PACKAGES = ["ortops", "ortops.torch", "ortops.export"]


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def _lines(name, thing):
    if inspect.ismodule(thing):
        for member in sorted(thing.__all__):
            yield from _lines(f"{name}.{member}", getattr(thing, member))
        return
    if not callable(thing):
        yield name
        return
    yield f"{name}{_signature(thing)}"
    if inspect.isclass(thing):
        for member, value in sorted(vars(thing).items()):
            if not member.startswith("_"):
                yield from _lines(f"{name}.{member}", value)


def public_names():
    return [line for package in _PACKAGES for line in _lines(package, importlib.import_module(package))]


def test_the_public_names_and_signatures_are_as_promised():
    assert public_names() == Path(__file__).with_name("public_names.txt").read_text().splitlines()
