"""Undoes Dynamo's rewrites for Inductor, where they round otherwise than eager does."""

import torch
from torch import fx

from mfusion_backend.frontend.origins import op_name

_FUSED = {torch.mul: torch.addcmul, torch.div: torch.addcdiv}


def restore_fused_ops(module: fx.GraphModule) -> None:
    """Dynamo spells `x.addcmul_(a, b, value=v)` as `fma(a * b, v, x)`, and `addcdiv_` likewise."""
    found = [node for node in module.graph.nodes if op_name(node.target) == "prims.fma"]
    for node in found:
        product, value, x = node.args
        if isinstance(value, int | float) and product.target in _FUSED and len(product.users) == 1:
            node.target = _FUSED[product.target]
            node.args, node.kwargs = (x, *product.args), {"value": value}
            module.graph.erase_node(product)
    if found:
        module.recompile()
