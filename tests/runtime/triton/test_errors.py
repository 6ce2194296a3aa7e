import sys

import pytest
import torch

from mfusion_backend.runtime.triton import workers
from mfusion_backend.runtime.triton.errors import TritonMissing, is_overflow, require_triton
from tests.runtime.triton.programs import run


def test_overflow_is_told_from_other_errors():
    assert is_overflow("ub overflow, requires 2097152 bits while 1572864 bits available!")
    assert is_overflow(RuntimeError("out of resource: shared memory, Required: 262144"))
    assert not is_overflow("int32 overflow detected for operation sub")
    assert not is_overflow("sub overflow")


@pytest.mark.parametrize("backend", [None, "npu", "cuda"])
def test_a_missing_triton_says_what_to_install(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(TritonMissing, match=r'pip install "?triton'):
        require_triton(backend)


def test_a_launch_without_triton_says_so(monkeypatch):
    workers.stop_workers()
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(TritonMissing):
        run("", torch.ones(1))
