"""No modules import each other in a circle.

In Rust the rule is for siblings. A module and its own children are parts of one thing, such as a
type and its `impl` blocks, and may use each other.
"""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest
from support import ROOT

CRATES = sorted(file.parent for file in ROOT.glob("*/src/lib.rs"))
USE = re.compile(r"\buse ([^;]+);")


def rust_modules(folder):
    """Returns the code of each module by its path, without comments and tests."""
    modules = {}
    for file in folder.rglob("*.rs"):
        path = file.relative_to(folder).with_suffix("").parts
        if path[-1] != "tests":
            code = file.read_text().partition("#[cfg(test)]\nmod tests {")[0]
            modules[path[:-1] if path[-1] in ("mod", "lib") else path] = re.sub("//.*", "", code)
    return modules


def flatten(tree):
    """Turns `a::{b, c as d}` into `a::b` and `a::c`."""
    tree = re.sub(r"\s+as \w+|\s+", "", tree)
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(group[1] + each for each in group[2].split(",") if each)
        tree = tree[: group.start()] + paths + tree[group.end() :]
    return [each for each in tree.split(",") if each]


def items_used_by(module, modules):
    """Yields the path from the crate's root of each item of the crate that a module names."""
    code = modules[module]
    imported = [path for tree in USE.findall(code) for path in flatten(tree)]
    for path in imported + re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", code)):
        names, base = path.split("::"), module
        if names[0] not in ("crate", "self", "super") and (*module, names[0]) not in modules:
            continue
        while names and names[0] in ("crate", "self", "super"):
            base = {"crate": (), "self": base, "super": base[:-1]}[names.pop(0)]
        yield (*base, *names)


@pytest.mark.parametrize("folder", [ROOT / "src", *CRATES], ids=lambda each: each.parent.name)
def test_rust_modules(folder):
    modules = rust_modules(folder)
    uses = {module: list(items_used_by(module, modules)) for module in modules}

    def home_of(item, seen=()):
        """Returns the module that defines an item, following re-exports."""
        module = next(item[:end] for end in range(len(item), -1, -1) if item[:end] in modules)
        name = item[len(module) :][:1]
        origins = (each for each in uses[module] if each[-1:] == name and each not in (*seen, item))
        return home_of(origin, (*seen, item)) if (origin := next(origins, None)) else module

    graph = defaultdict(set)
    for module, items in uses.items():
        for home in map(home_of, items):
            depths = (at for at, (a, b) in enumerate(zip(module, home, strict=False)) if a != b)
            if (depth := next(depths, None)) is not None:
                graph[module[: depth + 1]].add(home[: depth + 1])
    assert graph
    TopologicalSorter(graph).prepare()


def test_python_modules():
    graph = defaultdict(set)
    for file in (ROOT / "python/gradmill").rglob("*.py"):
        module = file.with_suffix("")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                names = [node.module] if node.module else [each.name for each in node.names]
                graph[module].update(module.parents[node.level - 1] / name for name in names)
    assert graph
    TopologicalSorter(graph).prepare()
