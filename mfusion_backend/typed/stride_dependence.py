"""Finds the arguments for which a contiguous copy would give another result than the original."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mfusion_backend.torch_internals import base_of, pytree, version_of

# Whether these return a view or a copy depends on the strides of their operand.
_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})
_READS_STRIDES = frozenset(
    {
        "as_strided",
        "as_strided_",
        "as_strided_copy",
        "as_strided_scatter",
        "dim_order",
        "resize_",
        "resize_as_",
        "stride",
    }
)
# The strides of their results do not depend on those of their operands.
_FIXED_LAYOUT = frozenset({"addmm", "bmm", "embedding", "layer_norm", "linear", "mm"})
# These fill a tensor that has their operand's strides, in memory order.
_RANDOM_FILLS = frozenset(
    {
        "alpha_dropout",
        "bernoulli",
        "bernoulli_",
        "cauchy_",
        "dropout",
        "dropout_",
        "exponential_",
        "geometric_",
        "gumbel_softmax",
        "log_normal_",
        "multinomial",
        "native_dropout",
        "normal",
        "normal_",
        "poisson",
        "rand_like",
        "randint_like",
        "randn_like",
        "random_",
        "rrelu",
        "rrelu_",
        "uniform_",
    }
)


class _PossibleCopy(NamedTuple):
    source: Tensor
    result: Tensor
    versions: tuple[int, int]
    argument_indices: frozenset[int]


class StrideDependence:
    """Follows one run. Each set holds indices of inputs."""

    def __init__(self, arguments: Mapping[int, Tensor]) -> None:
        self._arguments = arguments
        # For each tensor, the arguments on which its strides depend. It is kept alive for its id.
        self._origins = {id(x): (x, frozenset([index])) for index, x in arguments.items()}
        self._possible_copies: list[_PossibleCopy] = []
        self.dependent_arguments: set[int] = set()
        self.random_order_arguments: set[int] = set()

    def record_op(
        self,
        name: str,
        operands: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        is_user_call: bool,
    ) -> None:
        origins = [self._origins[id(x)] for x in operands if id(x) in self._origins]
        if not origins or name in _FIXED_LAYOUT:
            return
        source = origins[0][0]
        indices = frozenset[int]().union(*(x for _, x in origins))
        if name in _READS_STRIDES or (name == "is_contiguous" and is_user_call):
            self.dependent_arguments |= indices
        elif name in _RANDOM_FILLS and _is_random(name, operands, kwargs):
            self.random_order_arguments |= indices
        elif _may_copy(name, kwargs) and isinstance(result, Tensor):
            versions = version_of(source), version_of(result)
            self._possible_copies.append(_PossibleCopy(source, result, versions, indices))
        for tensor in pytree.tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._origins[id(tensor)] = tensor, indices

    def record_outputs(self, outputs: Iterable[Any]) -> None:
        """A possible copy matters if either side is updated, or if the caller can reach both."""
        output_bases = [_get_base_id(x) for x in outputs if isinstance(x, Tensor)]
        argument_bases = [_get_base_id(x) for x in self._arguments.values()]
        for source, result, versions, indices in self._possible_copies:
            is_updated = versions != (version_of(source), version_of(result))
            is_shared = False
            with contextlib.suppress(ValueError):
                other_bases = [*output_bases, *argument_bases]
                del other_bases[output_bases.index(_get_base_id(result))]
                is_shared = _get_base_id(source) in other_bases
            if is_updated or is_shared:
                self.dependent_arguments |= indices


def _may_copy(name: str, kwargs: Mapping[str, Any]) -> bool:
    always_copies = name == "clone" or name.endswith("_like")
    return name in _MAY_COPY or ("memory_format" in kwargs and not always_copies)


def _is_random(name: str, operands: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Dropout draws nothing outside training, or with a probability of 0."""
    is_training = kwargs.get("training", kwargs.get("train", all(x is not False for x in operands)))
    probability = kwargs.get("p")
    has_zero_probability = isinstance(probability, int | float) and probability == 0
    return not name.startswith(("dropout", "alpha_dropout", "rrelu")) or (
        bool(is_training) and not has_zero_probability
    )


def _get_base_id(tensor: Tensor) -> int:
    base = base_of(tensor)
    return id(tensor if base is None else base)
