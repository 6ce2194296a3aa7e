"""Compares random programs with eager, from fresh seeds, for as long as asked."""

import argparse
import faulthandler
import itertools
import secrets
import sys
import time
import traceback
import zlib
from pathlib import Path

import hypothesis
from hypothesis import Phase

from tests import machines
from tests.properties.search import Search
from tests.properties.strategies import LONGEST, THEMES

SLOW_SECONDS = 60


class Recording(Search):
    """Keeps the running program in a file, which outlives a crash."""

    def __init__(self, machine, running, deadline):
        super().__init__(machine)
        self._running, self._deadline = running, deadline
        self.failure = None

    def check(self, text):
        if self.failure is None and time.monotonic() > self._deadline:
            return
        self._running.write_text(text)
        start_time = time.monotonic()
        try:
            super().check(text)
        except hypothesis.errors.UnsatisfiedAssumption:
            raise
        except Exception:
            self.failure = text
            raise
        finally:
            self._running.unlink()
            if (seconds := time.monotonic() - start_time) > SLOW_SECONDS:
                path = self._running.with_name(f"slow_{zlib.crc32(text.encode()):08x}.py")
                path.write_text(text)
                print(f"SLOW: {path} took {seconds:.0f} s", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.properties", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--machine", choices=machines.NAMES, default="cpu")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="the first seed")
    parser.add_argument("--themes", nargs="+", choices=THEMES, default=THEMES, metavar="THEME")
    parser.add_argument("--max-steps", type=int, default=LONGEST, help="ops in a program")
    parser.add_argument("--no-shrink", action="store_true", help="keep failures as first found")
    parser.add_argument("--failures", type=Path, default=Path("build/failures"), help="a directory")
    return parser.parse_args()


def explore(machine, arguments):
    deadline = time.monotonic() + 60 * arguments.minutes
    arguments.failures.mkdir(parents=True, exist_ok=True)
    search = Recording(machine, arguments.failures / f"running_{arguments.seed}.py", deadline)
    phases = [Phase.generate] if arguments.no_shrink else [Phase.generate, Phase.shrink]
    for seed in itertools.count(arguments.seed):
        if time.monotonic() > deadline:
            print(f"drawn: {dict(sorted(search.feature_counts.items()))}")
            return search.counts["failed"]
        theme, search.failure = arguments.themes[seed % len(arguments.themes)], None
        try:
            hypothesis.seed(seed)(search.property(theme, arguments.max_steps, phases=phases))()
        except Exception:
            if search.failure is None:
                raise
            search.counts["failed"] += 1
            path = arguments.failures / f"{machine.name}_{seed}.py"
            path.write_text(search.failure)
            path.with_suffix(".txt").write_text(traceback.format_exc())
            print(f"FAILED: {path}")
        print(f"seed {seed} ({theme}); so far {dict(search.counts)}", flush=True)


if __name__ == "__main__":
    faulthandler.enable()
    arguments = parse_arguments()
    for machine in machines.enter(arguments.machine):
        sys.exit(1 if explore(machine, arguments) else 0)
