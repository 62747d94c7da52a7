"""Inside the package, one name means one thing."""

import ast
from collections import defaultdict
from pathlib import Path

import omni_sm_serve

PACKAGE = Path(omni_sm_serve.__file__).parent


def test_no_two_modules_define_a_class_of_the_same_name():
    homes = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].add(str(path.relative_to(PACKAGE)))
    assert homes["OmniError"] == {"errors.py"}
    assert {name: sorted(paths) for name, paths in homes.items() if len(paths) > 1} == {}
