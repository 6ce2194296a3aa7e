import signal

import pytest
import torch

from mfusion_backend.toolchains import cpu
from tests import machines, support


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MFUSION_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def subprocesses_raise_the_same_warnings(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONWARNINGS", ",".join(pytestconfig.getini("filterwarnings")))
        yield


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def private_graph_cache():
    """Tests patch the compiler, so none may load a graph that another test compiled."""
    support.renew_cache_namespace()


@pytest.fixture(params=machines.MACHINES)
def machine(request):
    yield from machines.enter(request.param)


@pytest.fixture
def without_matrix_units(monkeypatch):
    """So that every host generates these kernels."""
    monkeypatch.setattr(cpu, "left_to_library", lambda ops, **settings: None)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, where tests of Ctrl-C would hang."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
