"""One file for each method, with its result type. The public names are exported by `jaxrisk`."""
