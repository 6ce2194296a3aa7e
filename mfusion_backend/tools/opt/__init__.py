"""`mfusion-opt`: runs passes on a file of IR or of Torch-dialect MLIR."""
