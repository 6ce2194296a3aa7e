"""What the offline compilers share."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import triton


@contextlib.contextmanager
def private_cache() -> Iterator[Path]:
    """A folder for all that Triton writes during one compile."""
    with tempfile.TemporaryDirectory() as name, triton.knobs.cache.scope():
        triton.knobs.cache.dir = f"{name}/cache"
        triton.knobs.cache.dump_dir = f"{name}/dump"
        yield Path(name)


def describe(failure: BaseException) -> str:
    """The compiler's own error lines if it has any, without the IR that it prints around them."""
    accounts = [f"{type(failure).__name__}: {failure}"]
    while (cause := failure.__cause__) is not None:
        accounts.append(f"{type(cause).__name__}: {cause}")
        failure = cause
    text = "\n".join(accounts)
    return "\n".join(dict.fromkeys(re.findall(r"(?<!PTXAS )\berror: (.*)", text))) or text
