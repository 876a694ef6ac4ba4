"""The rules for reading the package with ease that ruff can't check."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import trialstore

PACKAGE = Path(trialstore.__file__).parent
MOST_FILES_IN_A_FOLDER = 12


@pytest.fixture(scope="module")
def classes():
    """Each class's definition, by its file and line."""
    found = {}
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                found[f"{path.relative_to(PACKAGE)}:{node.lineno}"] = node
    return found


def test_no_two_classes_share_a_name(classes):
    by_name = defaultdict(list)
    for where, node in classes.items():
        by_name[node.name.lstrip("_")].append(where)
    assert {name: found for name, found in by_name.items() if len(found) > 1} == {}


def test_every_class_has_a_docstring(classes):
    # ruff asks for one only in public modules.
    assert [where for where, node in classes.items() if not ast.get_docstring(node)] == []


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert [folder for folder, count in counts.items() if count > MOST_FILES_IN_A_FOLDER] == []
