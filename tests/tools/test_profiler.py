import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support import compile_with_report


def kernel_events(profiler):
    """On a GPU, the device's own events bear the same names."""
    events = (x for x in profiler.events() if x.device_type == torch.autograd.DeviceType.CPU)
    return [event for event in events if event.name.startswith("fused_")]


def test_kernels_appear_by_name_forward_and_backward(machine):
    compiled, report = compile_with_report(lambda x: x.sin() * 2)
    x = torch.randn(8, 16, requires_grad=True)
    compiled(x).sum().backward()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        compiled(x).sum().backward()
    assert len(report.kernels) == 2
    assert [x.name for x in kernel_events(profiler)] == [x.name for x in report.kernels]


def test_a_kernel_that_raises_ends_its_event():
    compiled, _ = compile_with_report(lambda x, index: x[index] + 1)
    x = torch.randn(4)
    compiled(x, torch.tensor([1, 2]))
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        with pytest.raises(IndexError):
            compiled(x, torch.tensor([1, 9]))
        x.cos()
    (event,) = kernel_events(profiler)
    assert "aten::cos" not in [child.name for child in event.cpu_children]
