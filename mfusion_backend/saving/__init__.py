"""Writes compiled programs to files, and reads them back.

Reading imports neither Dynamo nor sympy, which take longer to import than a model takes to load.
"""
