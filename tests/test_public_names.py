"""What an editor shows of the public interface."""

import inspect
import re

import pytest

import trialstore


def _members(name):
    value = getattr(trialstore, name)
    yield name, value
    for member in dir(value) if inspect.isclass(value) else ():
        found = inspect.getattr_static(value, member)
        found = getattr(found, "fget", getattr(found, "__func__", found))
        is_ours = inspect.isfunction(found) and found.__module__.startswith("trialstore")
        if is_ours and not member.startswith("_"):
            yield f"{name}.{member}", getattr(value, member)


MEMBERS = dict(pair for name in trialstore.__all__ for pair in _members(name))


def test_every_public_name_has_a_docstring():
    assert [name for name, value in MEMBERS.items() if not inspect.getdoc(value)] == []


@pytest.mark.parametrize("name", [n for n, v in MEMBERS.items() if "Args:" in (v.__doc__ or "")])
def test_a_list_of_arguments_is_complete(name):
    parameters = set(inspect.signature(MEMBERS[name]).parameters) - {"self"}
    described = re.search(r"Args:\n(.*?)(\n\n|\Z)", inspect.getdoc(MEMBERS[name]), re.S)[1]
    assert set(re.findall(r"^    \**(\w+):", described, re.M)) == parameters


def test_every_type_of_ours_that_a_public_call_returns_is_exported():
    foreign = {"Any", "None", "Path", "Future", "IO", "AbstractContextManager", "Iterator"}
    foreign |= {"Study", "ObjectiveFuncType", "DataFrame", "Iterable", "Mapping", "Sequence"}
    for name, value in MEMBERS.items():
        returns = getattr(getattr(value, "fget", value), "__annotations__", {}).get("return")
        returns = getattr(returns, "__name__", str(returns))
        assert set(re.findall(r"\b[A-Z]\w+", returns)) - foreign <= set(trialstore.__all__), name
