"""Rebuilds the containers in which a typed function returns its results."""

from dataclasses import dataclass
from typing import Any

from mfusion_backend.torch_internals import pytree


@dataclass(frozen=True, eq=False)
class Container:
    """Builds an object of a type that PyTorch's pytrees know, such as a named tuple."""

    kind: Any
    context: Any

    def __call__(self, *items: Any) -> Any:
        return pytree.SUPPORTED_NODES[self.kind].unflatten_fn(list(items), self.context)
