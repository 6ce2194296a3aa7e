import torch

from mfusion_backend.backend import Compiler
from mfusion_backend.options import Options


def compiled(function, *listed, dynamic=None, fullgraph=True, **options):
    """With the plugins' outcomes, which fill in as it is called."""
    outcomes = []
    compiler = Compiler(Options(plugins=listed, **options), lambda x: outcomes.extend(x.plugins))
    return torch.compile(function, backend=compiler, fullgraph=fullgraph, dynamic=dynamic), outcomes


def assert_same_gradients(fast, function, *inputs):
    results = fast(*inputs), function(*inputs)
    torch.testing.assert_close(*results)
    wanted = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), wanted) for y in results))
