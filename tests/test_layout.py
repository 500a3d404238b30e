"""The rules of docs/architecture.md, checked on the source."""

import ast
import collections
import graphlib

from tests.helpers import ROOT

LAYERS = [
    {"errors", "_version"},
    {"_util"},
    {"_files"},
    {"_tensors"},
    {"_text"},
    {"_loading"},
    {"_sources"},
    {"_api"},
    {"tokens", "checkpoints"},
    {"weights", "calibration", "pythia"},
    {"models"},
    {"_demo"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {name: number for number, layer in enumerate(LAYERS) for name in layer}
TREES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for path in (ROOT / "src/jaxdata").rglob("*.py")
}


def imports(module):
    """The modules of ours that it imports anywhere, in functions and for type checkers too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import."
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                if node.module in TREES:
                    yield name if name in TREES else node.module


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({module: set(imports(module)) for module in TREES}).prepare()


def test_imports_point_down_and_leave_the_private_modules_of_public_packages_alone():
    wrong = []
    for module in TREES.keys() - {"jaxdata"}:
        own = module.split(".")[1]
        for target in imports(module):
            _, other, *inside = target.split(".") if "." in target else ("", "models")
            is_private = not other.startswith("_") and any(each[0] == "_" for each in inside)
            is_private &= inside != ["_shared"]
            if other != own and (HEIGHT[other] >= HEIGHT[own] or is_private):
                wrong.append(f"{module} imports {target}")
    assert wrong == []


def test_no_two_classes_share_a_name():
    places = collections.defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in places.items() if len(modules) > 1} == {}


def test_no_module_needs_a_private_part_of_jax_to_be_imported():
    at_the_top = [
        ast.unparse(node)
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert [each for each in at_the_top if "jax._src" in each] == []
