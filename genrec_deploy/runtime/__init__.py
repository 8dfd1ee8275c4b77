"""Loading checkpoints and bundles, and predicting with them."""
