"""What a ranking response reports about its request."""

from dataclasses import dataclass, field

from genrec_deploy.core.schema import Json


@dataclass
class ResponseWarnings:
    """The parts of a request that its response reports. Each `dict[str, None]` serves as an ordered set."""

    unknown: dict[str, None] = field(default_factory=dict)  # item IDs that are not in the item table
    unknown_values: dict[str, dict[str, None]] = field(default_factory=dict)  # by categorical feature
    defaulted: dict[str, None] = field(default_factory=dict)  # features that the request omits
    withdrawn: dict[str, None] = field(default_factory=dict)  # withdrawn items among the candidates

    def copy(self) -> "ResponseWarnings":
        """Return a deep copy."""
        unknown_values = {name: dict(values) for name, values in self.unknown_values.items()}
        return ResponseWarnings(dict(self.unknown), unknown_values, dict(self.defaulted), dict(self.withdrawn))

    def to_json(self) -> Json:
        """Return the response's fields. "unknown" is always present, and the others only if they are not empty."""
        fields: Json = {"unknown": list(self.unknown)}
        if self.unknown_values:
            fields["unknown_values"] = {name: list(values) for name, values in self.unknown_values.items()}
        if self.defaulted:
            fields["defaulted"] = list(self.defaulted)
        if self.withdrawn:
            fields["withdrawn"] = list(self.withdrawn)
        return fields
