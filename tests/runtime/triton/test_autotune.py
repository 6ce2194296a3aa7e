"""The rule by which a measured rival replaces the first candidate."""

import pytest

from mfusion_backend.runtime.triton.autotune import clear_winner


@pytest.mark.parametrize(
    ("milliseconds", "winner"),
    [
        ([1.0, 2.0], 0),
        ([1.0, 0.99], 0),  # within the noise
        ([0.0020, 0.0018], 0),  # within the resolution of events
        ([1.0, 0.9, 0.8], 2),
    ],
)
def test_only_a_clear_gain_counts(milliseconds, winner):
    assert clear_winner(milliseconds) == winner
