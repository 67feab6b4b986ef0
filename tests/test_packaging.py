import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import jaxfqe

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def parse_versions(lines):
    requirements = [Requirement(text) for line in lines if (text := line.partition("#")[0].strip())]
    return {
        requirement.name: Version(specifier.version)
        for requirement in requirements
        for specifier in requirement.specifier
    }


def test_version_is_normalized_and_defined_once():
    assert "version" not in PYPROJECT["project"]
    source = (ROOT / PYPROJECT["tool"]["hatch"]["version"]["path"]).read_text("utf-8")
    assert f'__version__ = "{Version(jaxfqe.__version__)}"' in source


def test_ci_constraints_equal_the_declared_lower_bounds():
    project = PYPROJECT["project"]
    extras = project["optional-dependencies"]
    expected = parse_versions(project["dependencies"] + extras["hdf5"] + extras["sklearn"])
    constraints = parse_versions(
        (ROOT / ".ci" / "lower-bounds.txt").read_text("utf-8").splitlines()
    )
    assert constraints.pop("gymnasium") >= expected.pop("gymnasium")  # gymnax raises this bound
    assert constraints == expected
