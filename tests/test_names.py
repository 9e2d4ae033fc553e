"""A class's name means one thing in the whole source."""

import ast
from collections import defaultdict
from pathlib import Path

import cleave


def test_no_public_class_shares_its_name_with_another_class():
    source, classes = Path(cleave.__file__).parent, defaultdict(list)
    for path in set(source.rglob("*.py")) - set(source.glob("v1/*")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                classes[node.name.lstrip("_")].append((node.name, str(path.relative_to(source))))
    assert "Scheduler" in classes
    assert [same for name, same in classes.items() if len(same) > 1 and name in dict(same)] == []
