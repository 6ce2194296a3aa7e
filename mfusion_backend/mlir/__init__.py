"""Torch-dialect MLIR, in and out. Its functions need the optional torch-mlir package."""

__all__ = ["fuse_and_optimize"]


def fuse_and_optimize(
    torch_mlir_text: str, kernel_generator: str = "dvm", *, soc: str | None = None
) -> str:
    """The same module, with each group of ops that would be one kernel outlined as a function.

    `kernel_generator` is "cpu", "triton" or "ascendc", or AKG's "dvm", "akg" or "bisheng".
    Text that does not parse raises a `ValueError` with a `line` and a `column`.
    """
    from mfusion_backend.mlir import modules
    from mfusion_backend.pipeline import Pipeline

    if not isinstance(torch_mlir_text, str):
        name = type(torch_mlir_text).__name__
        raise TypeError(
            f"torch_mlir_text must be a str, not {name}; for a module, pass str(module)"
        )
    return modules.fuse(torch_mlir_text, "input.mlir", Pipeline(kernel_generator, soc))
