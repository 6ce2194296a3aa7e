"""The CPU generator: explicit vector code in LLVM IR."""
