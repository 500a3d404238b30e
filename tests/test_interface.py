"""Programs rely on these names. To add one, add it to the list; never remove or change one."""

import inspect
import re
import tomllib

import pytest

import jaxdata
from scripts.site import interface as public
from tests.helpers import DATA, ROOT, run_python


def interface():
    for module in public.MODULES:
        yield from (f"{module}.{name}" for name in public.names(module))
    for command, found in public.commands():
        words = [word for each in found.params for word in public.spellings(each)]
        yield " ".join([command, *filter(str.isupper, words)])
        yield from (f"{command} {word}" for word in words if not word.isupper())


def test_the_public_names_and_signatures_are_those_listed():
    assert sorted(interface()) == sorted((DATA / "interface.txt").read_text().splitlines())


def test_public_functions_are_documented():
    for name in public.MODULES:
        module = jaxdata if name == "jaxdata" else getattr(jaxdata, name.partition(".")[2])
        values = [getattr(module, each) for each in module.__all__]
        assert [each for each in values if callable(each) and not inspect.getdoc(each)] == []


def test_help_imports_nothing_slow():
    code = """
import contextlib, sys
from jaxdata.cli import main
for arguments in ["--help"], ["--version"], ["pythia", "analyze", "--help"]:
    with contextlib.suppress(SystemExit):
        main(arguments)
print("slow:", *sorted({"jax", "numpy", "fsspec"} & sys.modules.keys()))
"""
    printed = run_python(code).stdout
    assert f"\n{jaxdata.__version__}\n" in printed
    assert printed.splitlines()[-1] == "slow:"


@pytest.mark.parametrize("name", ["dependencies", "torch", "hf", "remote", "dask", "plot"])
def test_lower_bounds_are_the_versions_that_the_tests_run_with(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pinned = re.sub("_", "-", (ROOT / "constraints.txt").read_text().lower()).splitlines()
    required = project.get(name) or project["optional-dependencies"][name]
    assert [
        each for each in required if re.split("[;,]", each)[0].replace(">=", "==") not in pinned
    ] == []


def test_the_help_of_each_command_shows_an_example():
    leaves = {name: each for name, each in public.commands() if not hasattr(each, "commands")}
    assert len(leaves) > 10
    assert [name for name, each in leaves.items() if f"  {name}" not in each.help] == []
