"""Generators, which print tile programs."""
