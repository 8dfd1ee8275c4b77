"""The modules that are traced for export, built from the weights of the reference modules."""
