"""The directory structure of the package."""

from collections import Counter

from tests.support import ROOT

PACKAGE_DIRECTORY = ROOT / "genrec_deploy"
MAX_MODULES_PER_DIRECTORY = 14


def list_subpackages(name):
    return {path.parent.name for path in (PACKAGE_DIRECTORY / name).glob("*/__init__.py")}


def test_no_directory_has_too_many_modules():
    """cli/ is exempt, because it has one module for each command."""
    module_counts = Counter(path.parent for path in PACKAGE_DIRECTORY.rglob("*.py"))
    oversized_directories = {path for path, count in module_counts.items() if count > MAX_MODULES_PER_DIRECTORY}
    assert module_counts
    assert oversized_directories <= {PACKAGE_DIRECTORY / "cli"}


def test_both_families_have_the_same_subpackages():
    """Only retrieval has semantic IDs, so only it has tokenizers/."""
    assert list_subpackages("retrieval") == list_subpackages("ranking") | {"tokenizers"}
    assert "tokenizers" not in list_subpackages("ranking")
