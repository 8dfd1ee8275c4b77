"""Finds the column of a table that has a role, such as "user", by its name or by its position."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

RoleAliases = Mapping[str, Sequence[str]]  # a role, such as "user" -> the names of its column, in order of preference

NO_COLUMN = "none"  # as the name of a role's column, it disables the detection of that column


def normalize_column_name(name: str) -> str:
    """Return the form in which names are compared: `User ID`, `userId` and RecBole's `user_id:token` give `userid`."""
    return re.sub(r"[\W_]", "", name.partition(":")[0]).lower()


@dataclass(frozen=True)
class RoleMatcher:
    """Matches roles to column names."""

    role_aliases: RoleAliases
    requested_columns: Mapping[str, str]  # a role -> the user's name for its column, or a position from 1

    @property
    def positions(self) -> list[str]:
        """The requested columns that could be positions."""
        return [name for name in self.requested_columns.values() if name.isdecimal()]

    def find_columns(self, column_names: Sequence[str], role: str) -> list[int]:
        """Return the indices of the columns that match the user's name for `role`, or else its first matching alias.

        An exact match of the user's name takes precedence over a position, and over a match of normalized names.
        """
        requested_name = self.requested_columns.get(role)
        if requested_name in column_names:
            return [i for i, name in enumerate(column_names) if name == requested_name]
        if requested_name and requested_name.isdecimal():
            return [int(requested_name) - 1] if 1 <= int(requested_name) <= len(column_names) else []
        return _find_first_alias(column_names, [requested_name] if requested_name else self.role_aliases.get(role, ()))

    def count_matches(self, column_names: Sequence[str]) -> int:
        """Return the number of roles that `column_names` match by name. A position would match any row of data."""
        match_count = 0
        for role, aliases in self.role_aliases.items():
            if self.requested_columns.get(role, "").isdecimal():
                indices = _find_first_alias(column_names, [alias for alias in aliases if not alias.isdecimal()])
            else:
                indices = self.find_columns(column_names, role)
            match_count += bool(indices)
        return match_count


def _find_first_alias(column_names: Sequence[str], aliases: Sequence[str]) -> list[int]:
    """Return the indices of the columns that match the first of `aliases` that any column matches."""
    normalized_names = [normalize_column_name(name) for name in column_names]
    for alias in map(normalize_column_name, aliases):
        if alias in normalized_names:
            return [i for i, name in enumerate(normalized_names) if name == alias]
    return []
