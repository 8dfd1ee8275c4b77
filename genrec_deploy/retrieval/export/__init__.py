"""The optimized modules that `export` traces. They are exact rewrites of the modules in `modeling`."""
