"""Runs random programs through Hypothesis, and counts what became of them."""

from collections import Counter

from hypothesis import HealthCheck, given, note, reject, settings

from tests.properties.oracle import TorchRaises
from tests.properties.programs import run
from tests.properties.strategies import LONGEST, programs

SETTINGS = settings(
    database=None,
    deadline=None,
    max_examples=10,  # after these, Hypothesis mostly tries near copies; a new seed finds more
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


class Search:
    def __init__(self, machine):
        self.counts = Counter()
        self.feature_counts = Counter()  # of the distinct programs that were drawn
        self._machine = machine
        self._passed = set()  # many recipes give the same text, above all while shrinking

    def check(self, text):
        if text in self._passed:
            return
        try:
            report = run(text)["report"]
        except TorchRaises:
            self.counts["raised in PyTorch's tracing"] += 1
            reject()
        self._passed.add(text)
        self.counts["passed with kernels" if report.kernels else "passed without"] += 1

    def property(self, theme, longest=LONGEST, **overrides):
        @settings(SETTINGS, **overrides)
        @given(programs(theme, self._machine, longest))
        def equals_eager(program):
            text = program.text(**self._machine.options)
            note(text)
            if text not in self._passed:
                self.feature_counts.update(program.features)
            self.check(text)

        return equals_eager
