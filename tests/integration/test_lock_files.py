import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
NEEDS = {
    "requirements.txt": [*PYPROJECT["project"]["dependencies"], *EXTRAS["gcs"], *EXTRAS["s3"]],
    "requirements-build.txt": PYPROJECT["build-system"]["requires"],
}


@pytest.mark.parametrize("name", NEEDS)
def test_every_dependency_is_pinned_with_hashes_and_no_index_is_named(name):
    text = (ROOT / "deploy" / name).read_text()
    assert "://" not in text
    pins = {}
    for line in filter(str.strip, re.sub(r"#.*|\\\n", "", text).splitlines()):
        pin = re.fullmatch(r"([\w.-]+)==(\S+)(\s+--hash=sha256:[0-9a-f]{64})+\s*", line)
        assert pin, line
        pins[pin[1]] = pin[2]
    for needed in map(Requirement, NEEDS[name]):
        version = pins.get(canonicalize_name(needed.name))
        assert version and version in needed.specifier, f"{needed} is not in {name}: run `make lock`"
