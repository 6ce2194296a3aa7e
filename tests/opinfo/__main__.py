"""Runs PyTorch's OpInfo samples against mfusion, and prints the counts.

Verdicts are appended to a file as they come, and a later run skips the samples that are in it.
"""

import argparse
import fnmatch
import gc
import json
import multiprocessing
import signal
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from itertools import count
from pathlib import Path

import torch
from tqdm import tqdm

from tests.opinfo.judge import EXCUSES, FAULTS, PASSES, Trial, Verdict, blame, judge
from tests.opinfo.samples import MODES, OPS, Batch, shuffled_numbers

BATCH_SIZE = 32
CPU_SECONDS = 300  # for a batch; a hang counts as a crash


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", default=["*"], help="OpInfo names; * is a wildcard")
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--samples", type=int, help="at most this many for each op and mode")
    add("--generator", choices=("cpu", "triton", "ascendc"), default="cpu")
    add("--without-dynamo", action="store_true", help="build the FX graphs directly: twice as fast")
    add("--jobs", type=int, default=multiprocessing.cpu_count())
    add("--results", type=Path, default=Path("build/opinfo.jsonl"))
    add("--again", nargs="+", choices=(*PASSES, *EXCUSES, *FAULTS), default=[], metavar="KIND",
        help="also run the samples whose verdict was one of these")  # fmt: skip
    arguments = parser.parse_args()
    for pattern in arguments.ops:
        if not fnmatch.filter(OPS, pattern):
            parser.error(f"no OpInfo is named {pattern}")
    return arguments


def read_verdicts(path):
    lines = path.read_text().splitlines() if path.exists() else []
    verdicts = (Verdict(**json.loads(line)) for line in lines)
    return {(v.op, v.mode, v.number): v for v in verdicts}


def in_time(work, *args):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    return work(*args)


def in_forks(work, items, jobs, *args):
    """Yields each item with its result, or with None if it kills its process."""
    pending, context = list(items), multiprocessing.get_context("fork")
    while pending:
        pool = ProcessPoolExecutor(jobs, context)
        futures = {pool.submit(in_time, work, item, *args): item for item in pending}
        try:
            for future in as_completed(futures):
                if not isinstance(future.exception(), BrokenProcessPool):
                    pending.remove(futures[future])
                    yield futures[future], future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        # The pool works in order, so one of the first that are left broke it.
        suspects, pending = pending[:jobs], pending[jobs:]
        for item in suspects:
            yield from [(item, None)] if jobs == 1 else in_forks(work, [item], 1, *args)


def verdicts_on(batches, jobs, generator="cpu", uses_dynamo=True):
    crashed = []
    for batch, verdicts in in_forks(judge, batches, jobs, generator, uses_dynamo):
        if verdicts is None:
            crashed += batch.singles()
        else:
            yield from verdicts
    for single, verdicts in in_forks(judge, crashed, jobs, generator):
        if verdicts is None:
            ((_, verdict),) = in_forks(_blame_for_crash, [single], 1)
            verdicts = [verdict or Trial(single).verdict(0, "aot_eager fails", "it crashes")]
        yield from verdicts


def _blame_for_crash(single):
    return blame(Trial(single), "crash", "the process died")


def batches_of(wanted):
    """Every op has its first batch run before any has its second."""
    for start in count(0, BATCH_SIZE):
        parts = {key: numbers[start : start + BATCH_SIZE] for key, numbers in wanted.items()}
        if not any(parts.values()):
            return
        yield from (Batch(*key, tuple(numbers)) for key, numbers in parts.items() if numbers)


def print_counts(verdicts, numbers):
    modes = list(dict.fromkeys(mode for _, mode in numbers))
    rows = {"samples": Counter(mode for (_, mode), all in numbers.items() for _ in all)}
    rows["run"] = Counter(v.mode for v in verdicts)
    for kind in (*PASSES, *EXCUSES, *FAULTS):
        rows[kind] = Counter(v.mode for v in verdicts if v.kind == kind)
    print("| |", " | ".join(modes), "| all |\n" + "|---" * (len(modes) + 2) + "|")
    for name, row in rows.items():
        print(f"| {name} |", " | ".join(f"{row[m]:,}" for m in modes), f"| {row.total():,} |")


def main():
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    names = [name for name in OPS if any(fnmatch.fnmatchcase(name, p) for p in arguments.ops)]
    numbers = {(op, mode): shuffled_numbers(op, mode) for op in names for mode in arguments.modes}
    known = read_verdicts(arguments.results)
    done = {key for key, verdict in known.items() if verdict.kind not in arguments.again}
    wanted = {
        key: [n for n in all[: arguments.samples] if (*key, n) not in done]
        for key, all in numbers.items()
    }
    judge(Batch("add", "gradients", (0, 1)))  # so that each fork starts warm
    gc.freeze()
    gc.set_threshold(100_000)

    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    settings = arguments.generator, not arguments.without_dynamo
    fresh = verdicts_on(batches_of(wanted), arguments.jobs, *settings)
    with arguments.results.open("a", buffering=1) as file:
        for verdict in tqdm(fresh, total=sum(map(len, wanted.values())), disable=None):
            file.write(json.dumps(asdict(verdict)) + "\n")

    verdicts = [v for v in read_verdicts(arguments.results).values() if (v.op, v.mode) in numbers]
    faults = [v for v in verdicts if v.kind in FAULTS]
    for v in faults:
        print(f"{v.kind}: {v.op}, {v.mode}, sample {v.number}: {v.detail}")
    print_counts(verdicts, numbers)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
