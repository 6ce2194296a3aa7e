import pytest

from tests import machines


@pytest.fixture(params=["host_model", pytest.param("npu_ascendc", marks=pytest.mark.npu)])
def ascendc(request):
    yield from machines.enter(request.param)


@pytest.fixture
def host_model():
    """For tests that read its counters."""
    yield from machines.enter("host_model")
