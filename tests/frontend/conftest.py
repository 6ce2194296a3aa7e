from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest
import torch

from mfusion_backend.frontend.capture import Boxed, Role, capture
from mfusion_backend.frontend.importer import import_graph
from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.ir.graph import Graph, Op
from mfusion_backend.ir.verify import verify


class Reference:
    """A backend that evaluates the imported IR as it is, and keeps it for inspection."""

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.roles: list[Role] = []

    def __call__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return capture(module, inputs, self._compile_graph).function

    def _compile_graph(self, module: torch.fx.GraphModule, role: Role) -> Boxed:
        graph = import_graph(module)
        verify(graph)
        self.graphs.append(graph)
        self.roles.append(role)
        return lambda inputs: evaluate(graph, inputs)

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return torch.compile(function, backend=self, **{"fullgraph": True, **options})

    def check(self, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """Compares results, mutated inputs and the generator's state with eager's."""
        outcomes = []
        for run in (function, self.compile(function, **options)):
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            torch.manual_seed(1)
            outcomes.append((run(*copies), copies, torch.get_rng_state()))
        torch.testing.assert_close(outcomes[1], outcomes[0], equal_nan=True)
        return outcomes[1][0]

    def ops(self, name: str) -> list[Op]:
        return [op for graph in self.graphs for op in graph.ops if op.name == name]

    @property
    def fallbacks(self) -> dict[str, str]:
        calls = [op for op in self.ops("call") if op.attrs.get("reason")]
        return {op.origin.aten: op.attrs["reason"] for op in calls}


@pytest.fixture
def reference() -> Reference:
    return Reference()


@pytest.fixture(autouse=True)
def fresh_state() -> Iterator[None]:
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
