"""Models as bundles, which run with no tracing and no compiling."""
