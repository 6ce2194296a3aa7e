"""Loads the kernels of a plan, and describes each as the launcher reads it."""

from collections.abc import Callable
from typing import Any, Protocol

from mfusion_backend.runtime.ascendc.kernel import AscendCKernel
from mfusion_backend.runtime.device_kernel import Binary
from mfusion_backend.runtime.linked import LinkedKernel, Record
from mfusion_backend.runtime.size_program import SizeProgram
from mfusion_backend.schedule.plan import AnyCode, Code, TritonCode


class Library(Protocol):
    def address(self, symbol: str) -> int: ...


type Loaded = Library | Binary | AscendCKernel


class KernelTable:
    def __init__(self, load: Callable[[Any], Loaded], sizes: SizeProgram) -> None:
        self._load = load
        self._sizes = sizes
        self._kernels: dict[int, LinkedKernel] = {}  # by the id of their code

    def kernels(self) -> tuple[LinkedKernel, ...]:
        return tuple(self._kernels.values())

    def describe(self, code: AnyCode, *, inputs: int) -> Record:
        if id(code) not in self._kernels:
            self._kernels[id(code)] = self._link(code, self._load(code), inputs)
        return self._kernels[id(code)].record

    def _link(self, code: AnyCode, loaded: Loaded, inputs: int) -> LinkedKernel:
        if isinstance(loaded, Binary):
            assert isinstance(code, TritonCode), f"kernel {code.name} was loaded for Triton"
            return LinkedKernel(loaded.describe(self._sizes), loaded, code.programs)
        if isinstance(loaded, AscendCKernel):
            return LinkedKernel(loaded.describe(self._sizes, inputs), loaded, ())
        assert isinstance(code, Code), f"kernel {code.name} was loaded for the host"
        symbols = tuple(tuple(routine.symbol for routine in phase) for phase in code.phases)
        return LinkedKernel(self._cpu_kernel(code, loaded), loaded, symbols)

    def _cpu_kernel(self, code: Code, library: Library) -> Record:
        entry = self._sizes.entry
        phases = tuple(
            (tuple((library.address(r.symbol), entry(r.tasks), entry(r.work)) for r in phase),)
            for phase in code.phases
        )
        failures = tuple((failure.exception, failure.message) for failure in code.failures)
        return code.name, phases, self._sizes.entries(code.sizes), entry(code.scratch), failures
