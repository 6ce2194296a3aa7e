"""Compiles a function for declared types, ahead of time and without Dynamo.

compiling.py    `compile`: finds the sizes that no variant covers yet, and has each traced
annotations.py  annotations -> a Signature; exported.py does so for `torch.export`
tracer.py       runs the function under AOTAutograd -> a Variant, whose guards are its conditions
function.py     what the user calls: csrc/dispatcher.cpp, and Python for what that cannot answer
artifact.py     `save` and `load`

A trace is followed by:

watcher.py      the PyTorch calls; stride_dependence.py and autocast.py classify them
observer.py     the Python code, which monitoring.py reports -> a ReadSet, and Assumptions
snapshot.py     a ReadSet -> the Python objects that it reaches; guards.py makes a State of them
effects.py      compares a snapshot with the objects after each run

function.py and artifact.py load no part of the compiler.
"""
