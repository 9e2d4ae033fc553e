"""A class's name means one thing in the whole source."""

import ast
from collections import defaultdict
from pathlib import Path

import cleave


def test_no_two_classes_share_a_name():
    source, classes = Path(cleave.__file__).parent, defaultdict(list)
    for path in set(source.rglob("*.py")) - set(source.glob("v1/*")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                classes[node.name.lstrip("_")].append(str(path.relative_to(source)))
    assert "Scheduler" in classes
    assert {name: files for name, files in classes.items() if len(files) > 1} == {}
