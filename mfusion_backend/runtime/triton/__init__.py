"""Compiles, checks, tunes and interprets Triton kernels. Triton is imported only when needed."""
