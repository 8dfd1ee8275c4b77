"""The implementation of each command that makes or measures an artifact, and recipes that chain them."""
