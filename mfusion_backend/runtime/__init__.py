"""Build, cache, load and launch."""
