"""Rewrites of the IR, each a function from a graph to a graph."""
