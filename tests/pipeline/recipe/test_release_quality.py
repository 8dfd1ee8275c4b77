"""Which released bundles may lend their quality verdict to a new bundle."""

import pytest

from genrec_deploy.artifacts.manifest import CatalogUpdate, read_manifest
from genrec_deploy.pipeline.recipe.release_quality import _can_carry_verdict
from tests.support import ROOT

SAME_CODES = CatalogUpdate(sha256="a", recoded=False)
NEW_CODES = CatalogUpdate(sha256="b", recoded=True)


@pytest.mark.parametrize(
    ("update", "released_update", "expected"),
    [
        (SAME_CODES, None, True),
        (NEW_CODES, NEW_CODES, True),
        (NEW_CODES, SAME_CODES, False),
        (SAME_CODES, NEW_CODES, False),
        (None, NEW_CODES, False),
    ],
)
def test_verdict_carries_only_between_bundles_with_the_same_codes(update, released_update, expected):
    manifest = read_manifest(ROOT / "tests/formats/2/student-onnx")
    candidate = manifest.model_copy(update={"catalogue": update})
    released = manifest.model_copy(update={"catalogue": released_update})
    assert _can_carry_verdict(candidate, released) is expected
