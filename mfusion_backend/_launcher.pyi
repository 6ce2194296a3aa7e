from collections.abc import Callable
from typing import Any, final

from mfusion_backend.runtime.linked import Linked

@final
class Runner:
    """Runs a plan. `runtime.launcher.link` makes one."""

    linked: Linked

    def __init__(self, program: tuple[Any, ...], libraries: tuple[object, ...], /) -> None: ...
    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...
    def boxed(self, inputs: list[Any], /) -> tuple[Any, ...]:
        """Empties `inputs`, so that each is freed after its last use."""

@final
class CallGuard:
    """Calls `eager` inside `dual_level` or when `overlaps(args, mutated)`, and else `compiled`.

    The overlap test skips the arguments for which `is_exempt` returns True.
    """

    def __init__(
        self,
        compiled: Callable[..., Any],
        eager: Callable[..., Any],
        forward_ad_state: dict[str, Any],
        dual_level_key: str,
        mutated: tuple[int, ...],
        is_exempt: Callable[[Any], bool] | None,
        /,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

@final
class Dispatcher:
    """Checks a typed function's arguments, and runs the variant that holds for them."""

    def __init__(
        self,
        signature: tuple[Any, ...],
        guard: tuple[Any, ...],
        held: tuple[Any, ...],
        variants: tuple[Any, ...],
        otherwise: Callable[..., Any],
        increment_version: Callable[..., Any],
        is_write_tracked: Callable[[Any], bool] | None,
        is_traced_tensor: Callable[[Any], bool],
        /,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def overlaps(args: tuple[Any, ...], mutated: tuple[int, ...], /) -> bool:
    """Whether the bytes of a tensor at a `mutated` position meet those of any other tensor."""

def idle_arena_bytes() -> int:
    """The size of the arenas that are kept for later calls."""
