"""Small Triton functions. A generated module gets those that it calls."""

INTERPRETED = "INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)"

HELPERS = {
    "to_bf16": """
def to_bf16(x):
    if INTERPRETED:  # the interpreter's own cast truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(tl.bfloat16)
    return rounded
""",
    "from_bf16": """
def from_bf16(x):
    if INTERPRETED:  # the interpreter's own cast loses subnormals
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide
""",
    "dot_bf16": """
def dot_bf16(a, b, total):
    if INTERPRETED:  # the interpreter would multiply their bits
        total = tl.dot(from_bf16(a), from_bf16(b), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total
""",
    "maximum": """
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
""",
    "minimum": """
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
""",
    "multiply": """
def multiply(a, b):
    return a * b
""",
}
