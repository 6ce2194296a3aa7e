"""On a torch that mfusion is not tested with, checks each feature before its first use.

The checks run in another process, because Dynamo cannot compile inside a compile. Their outcome is
cached for each build of torch and of mfusion.
"""

import functools
import json
import os
import subprocess
import sys

from mfusion_backend import torch_version
from mfusion_backend.installation import describe_installation
from mfusion_backend.runtime import cache

_TIMEOUT_SECONDS = 600
is_checking = False  # True in the process that runs the checks


def require_feature(feature: str) -> None:
    """Raises `UnsupportedTorchError` if a behaviour of torch that `feature` needs has changed."""
    if torch_version.IS_TESTED_TORCH or is_checking:
        return
    if failures := _find_failures().get(feature):
        torch_version.reject_torch(feature, "; ".join(failures))


def find_unsupported_features() -> list[str]:
    """Returns a line for each failed check. A tested torch has none."""
    failures = {} if torch_version.IS_TESTED_TORCH else _find_failures()
    return [f"{feature}: {failure}" for feature in failures for failure in failures[feature]]


@functools.cache
def _find_failures() -> dict[str, list[str]]:
    """Returns the failed checks of each feature that has any."""
    key = cache.digest(("compatibility", describe_installation()))
    if (output := cache.find(key)) is None:
        output = _run_checks()
        if not json.loads(output):  # a failure may have a passing cause, such as a full disk
            cache.keep(key, output)
    failures: dict[str, list[str]] = json.loads(output)
    return failures


def _run_checks() -> bytes:
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    # Dumps and a disabled Dynamo are settings for the user's own program.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MFUSION_", "TORCH"))}
    process = subprocess.run(
        [sys.executable, "-P", "-m", f"{__name__}.checks"],
        env=environment | {"PYTHONPATH": search_path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT_SECONDS,
    )
    if process.returncode:
        message = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"its checks ended with status {process.returncode} ({message})"
        torch_version.reject_torch("torch.compile backend", cause)
    return process.stdout.splitlines()[-1]
