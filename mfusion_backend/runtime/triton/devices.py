"""Finds out which chip a device is."""

import dataclasses

import torch

from mfusion_backend.codegen.chips import Chip, ascend_chip, cuda_chip
from mfusion_backend.errors import OptionError, UserError
from mfusion_backend.runtime.device import indexed


def chip_of(device: torch.device) -> Chip:
    """Raises a `UserError` if no generator serves `device`."""
    device = indexed(device)
    return _cuda_chip_of(device) if device.type == "cuda" else _ascend_chip_of(device)


def _cuda_chip_of(device: torch.device) -> Chip:
    if torch.version.hip is not None:
        raise UserError(f"{device} is an AMD GPU; mfusion's kernels run on NVIDIA's")
    properties = torch.cuda.get_device_properties(device)
    return cuda_chip(10 * properties.major + properties.minor, properties.multi_processor_count)


def _ascend_chip_of(device: torch.device) -> Chip:
    properties = torch.get_device_module(device).get_device_properties(device.index)
    return dataclasses.replace(_listed_chip(properties.name), cores=properties.vector_core_num)


def _listed_chip(soc: str) -> Chip:
    """The bins of a family differ in their cores alone, so an unlisted one is like its kin."""
    families = {
        "Ascend910B": "Ascend910B4",
        "Ascend910_93": "Ascend910_9391",
        "Ascend950": "Ascend950PR_9589",
    }
    for family, member in families.items():
        if soc.startswith(family) and soc != family:  # a plain 910B is of the first generation
            return dataclasses.replace(ascend_chip(member), arch=soc)
    raise OptionError(f"mfusion runs on Ascend 910B, 910_93 and 950, but this device is {soc}")
