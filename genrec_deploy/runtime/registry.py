"""The registry of model families.

A new family is one package, one entry in `FAMILIES`, and its package's name in the import-linter layers. Only a new
command-line option or a recipe table needs edits elsewhere. See "Adding a family" in docs/architecture.md.
"""

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.family import Family
from genrec_deploy.module.family import MODULE
from genrec_deploy.ranking.family import RANKING
from genrec_deploy.retrieval.family import RETRIEVAL

FAMILIES: dict[str, Family] = {RETRIEVAL.name: RETRIEVAL, RANKING.name: RANKING, MODULE.name: MODULE}


def get_family(name: str) -> Family:
    """Return the family that a manifest, a preset or a report names. Raise InputError if there is none."""
    if name not in FAMILIES:
        raise InputError(
            f"this release has no model family {format_value(name)}; it has {', '.join(FAMILIES)}. "
            "Correct the name, or upgrade genrec-deploy."
        )
    return FAMILIES[name]
