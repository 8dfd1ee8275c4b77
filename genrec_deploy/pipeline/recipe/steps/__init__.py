"""The steps of a recipe run, with one class for each kind of step."""
