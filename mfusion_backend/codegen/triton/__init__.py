"""The Triton generator, for Ascend NPUs and CUDA GPUs."""
