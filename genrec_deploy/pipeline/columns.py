"""Divides the `--column` options of a command between its log and its catalog."""

from collections.abc import Mapping

from genrec_deploy.core.family import CATALOG_ITEM_ROLE

CATALOG_ROLES = (CATALOG_ITEM_ROLE, "codes")


def select_log_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of `columns` that are not for a catalog."""
    return {role: name for role, name in columns.items() if role not in CATALOG_ROLES}


def select_catalog_columns(columns: Mapping[str, str], has_log: bool) -> dict[str, str]:
    """Return the entries of `columns` for the catalog. The role "item" is the log's, if the command reads one."""
    roles = CATALOG_ROLES if has_log else (*CATALOG_ROLES, "item")
    return {role: name for role, name in columns.items() if role in roles}
