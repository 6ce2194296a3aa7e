"""The C++ that generated Ascend C kernels are built with, installed as package data."""
