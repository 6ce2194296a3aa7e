"""The table of random ops. A row is a line of Python, whose blanks `Operands` fills in.

Most rows give the same bits in any order of evaluation, so their results must equal eager's.
"""


def _rows(text):
    return tuple(line.strip() for line in text.strip().splitlines())


POINTWISE = _rows("""
    {a} + {b}
    {a} - {b}
    {a} * {b}
    {a} + {scalar}
    {a} * {scalar}
    {scalar} - {a}
    -{a}
    {a}.abs()
    {a} > {b}
    {a} == {b}
    {a} <= {scalar}
    torch.where({b} > 0, {a}, {c})
    {a}.masked_fill({same} != 1, {whole})
    torch.maximum({a}, {b}){unsigned}
    torch.minimum({a}, {b}){unsigned}
    {a}.clamp({shift}, 5){unsigned}
    {a}.relu(){unsigned}
    {a}.to({dtype})
""")
ARITHMETIC = _rows("""
    {a} / {b}
    {a} / {scalar}
    {a}.floor()
    {a}.ceil()
    {a}.round()
    {a}.trunc()
    {a}.sign()
    {a}.isnan()
    {a}.isinf()
    {a}.nan_to_num()
    {a}.square()
    {dividend} // {divisor}
    {dividend} % {divisor}{unsigned}
    {dividend}.fmod({divisor})
    {dividend}.div({divisor}, rounding_mode="trunc")
    {dividend} // {step}
    {a} & {b}
    {a} | {b}
    {a} ^ {b}
    ~{a}
    {a} << {step}
    {a} >> {step}
    {a}.logical_and({b})
    {a} * torch.arange({a}.size(-1))
    torch.full_like({a}, {whole})
""")
# These compute nothing, so they may also follow an inexact op.
MOVES = _rows("""
    {a}.permute({order})
    {a}.transpose({axis}, {other_axis})
    {a}.transpose({axis}, {other_axis}).contiguous()
    {a}.clone()
    {a}.reshape({shape})
    {a}.flatten({axis})
    {a}[{before}{start}::{step}]
    {a}[{before}:{start} + 1]
    {a}[{before}1:-1]
    {a}.select({axis}, {start})
    {a}.flip({axes})
    {a}.roll({shift}, {axis})
    {a}.unsqueeze({axis}).expand({expanded})
    {a}.repeat_interleave(2, {axis})
    {a}.repeat({repeats})
    torch.cat({a}.chunk(2, {axis})[::-1], {axis})
    F.pad({a}, {pads}, value=1)
    {a}.unfold({axis}, {window}, {step})
    {a}.diagonal({shift}, {axis}, {other_axis})
    {a}.tril({shift})
    fuse.barrier({a})
""")
# Each is a suffix of its operand, so that they form a chain.
VIEWS = _rows("""
    {a}.permute({order})
    {a}.transpose({axis}, {other_axis})
    {a}.reshape({shape})
    {a}.reshape({shape}).transpose(0, -1)
    {a}.flatten({axis})
    {a}.flip({axes})
    {a}.movedim({axis}, -1)
    {a}.unsqueeze({new_axis})
    {a}.squeeze({axis})
    {a}[{before}{slice_text}]
    {a}.unsqueeze({axis}).expand({expanded})
    {a}.unfold({axis}, {window}, {window})
""")
VIEW_CHAINS = ("{view_chain}",)
# These leave an axis of size 1, whose stride is arbitrary.
UNIT_AXES = _rows("""
    {a}.unsqueeze({new_axis}).transpose({axis}, {new_axis})
    {a}.narrow({axis}, {start}, 1).permute({order})
    {a}.unsqueeze({new_axis}).movedim({new_axis}, {axis}).contiguous()
    {a}.squeeze({axis})
    F.pad({a}.unsqueeze({new_axis}), {pads})
    F.pad({a}.narrow({axis}, {start}, 1).transpose({axis}, -1), {pads})
    {a}.unsqueeze({new_axis}).clone(memory_format=torch.channels_last)
""")
INDEXING = _rows("""
    torch.cat([{a}, {same} + 1, {a}[{before}:1]], {axis})
    torch.stack([{a}, {same}], {axis})
    {a}.gather({axis}, {picks})
    {a}.index_select({axis}, {few_picks})
    {a}[{before}{few_picks} - 1]
    {addend}.scatter_add({axis}, {picks}, {addend})
    {addend}.index_add({axis}, {few_picks}, {addend}.index_select({axis}, {few_picks}))
    {a}.slice_scatter({like}[{before}{start}::{step}], {axis}, {start}, None, {step})
    F.pad({a}[None], {pads}, mode="{pad_mode}")
    F.interpolate({real}[None, None], scale_factor={step})
""")
REDUCTIONS = _rows("""
    {small}.sum({axis}, keepdim={keep})
    {addend}.sum({axes}, keepdim={keep})
    {addend}.sum()
    {a}.amax({axes}, keepdim={keep}){unsigned}
    {a}.amin({axis}, keepdim={keep}){unsigned}
    {a} - ({a}.amax({axes}, keepdim=True){unsigned})
    {a} + {addend}.sum({axes}, keepdim=True)
    {a}.argmax({axis}, keepdim={keep})
    {a}.min({axis}, keepdim={keep}).indices
    {a}.argmin()
    {a}.any({axis}, keepdim={keep})
    {a}.all({axis}, keepdim={keep})
    {addend}.cumsum({axis})
    F.max_pool2d({real}[None], 3, {step}, 1){unsigned}
""")
PRODUCTS = _rows("""
    {factor} @ {other_factor}[..., :{count}, :].mT + 0
    {factor}.mT @ {other_factor}[..., -{count}:] + 0
    F.linear({factor}, {other_factor}.flatten(0, -2)[:{count}]) + 0
    {factor} @ {other_factor}.flatten(0, -2)[0] + 0
    F.conv1d({image}[:, :, 0], {filters}[:{count}, :, 0, :{window}], {sliding}){unsigned}
    F.conv2d({image}, {filters}[:{count}, :, :{window}, :3], {sliding}){unsigned}
    F.conv2d({image}, {filters}[0, :, None, :3, :3], {sliding}, 1, {image}.size(1)){unsigned}
""")
CONVOLUTIONS = _rows("""
    {convolution} + 0
    {convolution}{epilogue} + 0
    {convolution}{epilogue}.add(1).relu()
    {transposed_convolution}{epilogue} + 0
""")
UPDATES = _rows("""
    {target}.add_({source})
    {target}.mul_({scalar})
    {target}.neg_()
    {target}.copy_({source})
    {target}.masked_fill_({source} > 0, {whole})
    {target}[{before}{start}::{step}].fill_({whole})
    {target}[{before}{start}].mul_(2)
    {target}[{before}1:].add_({target}[{before}:-1].clone())
    {target}.copy_({target}.flip({axes}))
    {target}.transpose({axis}, {other_axis}).sub_(1)
    {target}.index_fill_({axis}, {few_picks}, {whole})
""")
# These are compared within a tolerance, so only `MOVES` may read them: others would magnify it.
INEXACT = _rows("""
    {real}.exp()
    {real}.log()
    {real}.sqrt()
    {real}.rsqrt()
    {real}.tanh()
    {real}.sigmoid()
    {real}.erf()
    {factor}.sin()
    F.silu({factor})
    F.gelu({finite})
    {factor}.softmax({axis})
    {factor}.log_softmax({axis})
    {finite}.logsumexp({axis})
    {factor}.mean({axes}, keepdim={keep})
    {finite}.var({axes}, correction=0, keepdim={keep})
    F.layer_norm({finite}, {a}.shape[-1:], eps=0.5)
    F.rms_norm({finite}, {a}.shape[-1:], eps=0.5)
    F.avg_pool2d({finite}[None], 3, {step}, 1)
""")
INEXACT_CONVOLUTIONS = ("F.silu({convolution})",)
# Also inexact. The last two have few queries, since the keys may be very many.
ATTENTION = _rows("""
    {fused_attention}
    {fused_attention}.transpose(1, 2).flatten(2)
    {unfused_attention}
    ({unfused_attention}).transpose(1, 2).flatten(2)
    F.scaled_dot_product_attention({keys}[:, :, :{count}], {keys}, {keys}.flip(2), scale=1 / 64)
    F.scaled_dot_product_attention({keys}[:, :, :150], {keys}, {keys}, None, 0.0, True, scale=0.25)
""")
