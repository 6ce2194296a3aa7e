"""Builds, loads and runs Ascend C kernels, on an NPU or on the host model."""
