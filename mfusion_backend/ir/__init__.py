"""Ops on symbolic shapes: build, verify, print, parse, evaluate."""
