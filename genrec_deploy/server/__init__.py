"""The HTTP server of `genrec-deploy serve`. It imports torch only if a bundle's target needs it."""
