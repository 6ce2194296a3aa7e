"""Writes the expressions of convolutions and attention, whose weights become further inputs."""

import math

import torch

from tests.properties.errors import require

CONVOLUTION_EPILOGUES = ("", "", ".relu()", ".clamp(0, 6)", ".mul(2).sub(1)", ".abs().flatten(2)")
MAX_TAP_COUNT = 50_000  # this many products of 9 and 4 have an exact sum in fp32
MAX_WORK_PER_ELEMENT = 60  # multiplications, for each element that an input may have


def _reshape_to_rank(expression, shapes, rank, rng):
    """Returns the expression with `rank` axes, and its shape in each call."""
    shapes = [list(shape) for shape in shapes]
    while len(shapes[0]) < rank:
        axis = rng.choice((0, 0, rng.randint(0, len(shapes[0]))))
        expression += f".unsqueeze({axis})"
        shapes = [[*shape[:axis], 1, *shape[axis:]] for shape in shapes]
    if (merged_count := len(shapes[0]) - rank + 1) > 1:
        expression += f".flatten(0, {merged_count - 1})"
        shapes = [[math.prod(shape[:merged_count]), *shape[merged_count:]] for shape in shapes]
    return expression, shapes


def _draw_group_count(channel_counts, rng):
    common = math.gcd(*channel_counts)
    divisors = [n for n in range(2, min(common, 64)) if common % n == 0]
    return rng.choice((1, common, rng.choice(divisors or [1])))


def write_convolution(operands, rank, *, is_transposed=False):
    """A convolution of the first operand over `rank` axes."""
    rng = operands.rng
    image, shapes = _reshape_to_rank(operands.finite, operands.shapes, rank + 2, rng)
    require(all(map(all, shapes)))
    if rng.random() < 0.35:  # channels last, as for a sequence of tokens
        image += ".movedim(-1, 1)"
        shapes = [[shape[0], shape[-1], *shape[1:-1]] for shape in shapes]
    channel_counts = [shape[1] for shape in shapes]
    groups = _draw_group_count(channel_counts, rng)
    filter_count = groups * rng.choice((1, 1, 2) if groups > 3 else (1, 2, 3, 8, 17, 32))
    kernel_size, stride, dilation, padding = [], [], [], []
    for axis in range(2, rank + 2):
        kernel_size.append(rng.choice((1, 2, 3, 3, 4, 5) if rank < 3 else (1, 2, 3)))
        stride.append(rng.choice((1, 1, 2, 3)))
        dilation.append(rng.choice((1, 1, 1, 2, 3)))
        reach = dilation[-1] * (kernel_size[-1] - 1)
        min_padding = -(-max(reach + 1 - min(shape[axis] for shape in shapes), 0) // 2)
        drawn = rng.choice((0, 1, reach // 2, reach))
        padding.append(min(drawn, reach // 2) if is_transposed else max(drawn, min_padding))
    window_size = math.prod(kernel_size)
    require(max(channel_counts) // groups * window_size <= MAX_TAP_COUNT)
    work = max(map(math.prod, shapes)) * window_size * filter_count // groups
    require(work <= MAX_WORK_PER_ELEMENT * operands.max_element_count)

    weight_shapes = [
        (n, filter_count // groups, *kernel_size)
        if is_transposed
        else (filter_count, n // groups, *kernel_size)
        for n in channel_counts
    ]
    dtype = operands.real_dtype
    weight = operands.add_parameter(weight_shapes, dtype)
    bias = None
    if rng.random() < 0.6:
        bias = operands.add_parameter([(filter_count,)] * len(shapes), dtype)
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if is_transposed:
        keywords["output_padding"] = [rng.randrange(n) for n in stride]
    features = {
        f"{rank}-d convolution": True,
        "padded convolution": any(padding),
        "strided convolution": max(stride) > 1,
        "dilated convolution": max(dilation) > 1,
        "grouped convolution": 1 < groups < max(channel_counts),
        "depthwise convolution": 1 < groups == max(channel_counts),
        "transposed convolution": is_transposed,
    }
    operands.features.update(name for name, is_present in features.items() if is_present)
    name = f"conv_transpose{rank}d" if is_transposed else f"conv{rank}d"
    return f"F.{name}({image}, {weight}, {bias}{_format_keywords(keywords)})"


def _format_keywords(keywords):
    return "".join(f", {name}={value}" for name, value in keywords.items())


def _draw_attention_operands(operands, dtype):
    """Returns the query, key and value, the query heads per key head, and the scores' shapes."""
    rng = operands.rng
    source = operands.finite + ".float()" * (dtype != operands.real_dtype)
    source, shapes = _reshape_to_rank(source, operands.shapes, 4, rng)
    require(all(map(all, shapes)))
    if rng.random() < 0.4:  # as after a projection, with the heads inside the tokens
        source += ".transpose(1, 2)"
        shapes = [[b, h, n, e] for b, n, h, e in shapes]
    if max(shape[3] for shape in shapes) > 64:
        width = rng.choice((8, 17, 64))
        source += f"[..., :{width}]"
        shapes = [[b, h, n, min(e, width)] for b, h, n, e in shapes]
    other_length = rng.choice((1, 2, 5, 16, 33, 70, 150))
    role = rng.choice(("query", "query", "key", "both"))
    if role == "query":
        common = math.gcd(*(shape[1] for shape in shapes))
        ratio = rng.choice([n for n in (1, 2, 3, 4, common) if common % n == 0])
        other_shapes = [(b, h // ratio, other_length, e) for b, h, _, e in shapes]
        key, value = (operands.add_parameter(other_shapes, dtype) for _ in range(2))
        query, score_shapes = source, [(b, h, n, other_length) for b, h, n, _ in shapes]
    elif role == "key":
        ratio = rng.choice((1, 1, 2, 3))
        other_shapes = [(b, h * ratio, other_length, e) for b, h, _, e in shapes]
        query, key = operands.add_parameter(other_shapes, dtype), source
        value = operands.add_parameter(shapes, dtype)
        score_shapes = [(b, h * ratio, other_length, n) for b, h, n, _ in shapes]
    else:
        ratio, query, key, value = 1, source, source, operands.add_parameter(shapes, dtype)
        score_shapes = [(b, h, n, n) for b, h, n, _ in shapes]
    for scores, shape in zip(score_shapes, shapes, strict=True):
        require(math.prod(scores) <= 8 * operands.max_element_count)
        require(math.prod(scores) * shape[3] <= MAX_WORK_PER_ELEMENT * operands.max_element_count)
    return query, key, value, ratio, score_shapes


def write_attention(operands, *, is_fused):
    """`scaled_dot_product_attention` if `is_fused`, or else matmul, softmax and matmul."""
    rng, dtype = operands.rng, operands.real_dtype
    if not is_fused and dtype.itemsize < 4:  # a half type would magnify the softmax's last bit
        dtype = torch.float32
    query, key, value, ratio, score_shapes = _draw_attention_operands(operands, dtype)
    scale = rng.choice((1 / 64, 0.1, 0.25))
    masking = rng.choice(("no", "causal", "boolean", "additive"))
    mask = None
    if masking in ("boolean", "additive"):
        is_kept = [rng.random() < probability for probability in (0.5, 0.3, 0.7, 1)]
        first_axis = rng.choice((0, 0, 2))
        mask_shapes = [
            [n if keeps else 1 for n, keeps in zip(shape, is_kept, strict=True)][first_axis:]
            for shape in score_shapes
        ]
        mask = operands.add_parameter(mask_shapes, torch.bool if masking == "boolean" else dtype)
    operands.features.add("SDPA" if is_fused else "hand-written attention")
    operands.features.add(f"attention with {masking} mask")
    if ratio > 1:
        operands.features.add("attention with grouped heads")
    if is_fused:
        keywords = {
            "attn_mask": mask,
            "is_causal": masking == "causal",
            "scale": rng.choice((scale, None)),
            "enable_gqa": ratio > 1,
        }
        given = _format_keywords({name: value for name, value in keywords.items() if value})
        return f"F.scaled_dot_product_attention({query}, {key}, {value}{given})"
    if ratio > 1:
        key, value = (f"{name}.repeat_interleave({ratio}, 1)" for name in (key, value))
    scores = f"({query} @ {key}.mT * {scale})"
    if masking == "causal":
        mask = f"(torch.arange({query}.size(2))[:, None] >= torch.arange({key}.size(2)))"
    if masking == "additive":
        scores = f"({scores} + {mask})"
    elif mask:
        scores += f".masked_fill(~{mask}, {rng.choice(('-torch.inf', '-1e9'))})"
    return f"{scores}.softmax(-1) @ {value}"
