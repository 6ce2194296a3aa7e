"""The names that select a generator's rules in `mfusion-opt` and `fuse_and_optimize`."""

GENERATORS = {
    "cpu": "cpu",
    "triton": "triton",
    "ascendc": "ascendc",
    # AKG's names. DVM drives the vector and cube units itself, as Ascend C does. The other two hand
    # loop nests to a compiler, as Triton does.
    "dvm": "ascendc",
    "akg": "triton",
    "bisheng": "triton",
}
