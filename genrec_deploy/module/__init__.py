"""The family for a user's own `nn.Module`, which a `ModuleSpec` describes. See docs/modules.md."""
