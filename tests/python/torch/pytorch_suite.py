"""Runs PyTorch's own distributed_test.py on Gloo and on kvlane, and prints the counts.

    $(tests/python/environment torch)/bin/python tests/python/torch/pytorch_suite.py

It fails if a test that passes on Gloo doesn't on kvlane. On kvlane it also runs the tests that
PyTorch keeps for other backends by name.
"""

import argparse
import collections
import contextlib
import fnmatch
import importlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path

import torch

import kvlane.torch  # noqa: F401

BACKENDS = "gloo", "kvlane"
RANKS, MANY_RANKS = "4", "8"
# These expect the text of Gloo's errors, so on kvlane any text passes. backend_checks.py has ours.
GLOOS_WORDS = "test_monitored_barrier_*", "test_barrier_timeout_*"
# These build their model only if the backend has Gloo's name.
GLOOS_NAME = ("test_accumulate_gradients_*",)
NAMES_A_BACKEND = re.compile(r"^(?!.*cuda).*(gloo|mpi|only.*nccl)", re.IGNORECASE)


def matches(name, patterns):
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def load(backend, folder):
    """PyTorch's module reads the backend's name as it is imported."""
    os.environ.update(BACKEND=backend, WORLD_SIZE=RANKS)
    os.environ["INIT_METHOD"] = f"file://{folder}/store"  # for a test that starts over
    from torch.testing._internal.common_distributed import DistTestCases

    for feature in "plugin", "ddp", "subgroup", "gpu", "cuda":  # as for Gloo
        DistTestCases.backend_feature[feature].add("kvlane")
    module = importlib.import_module("torch.testing._internal.distributed.distributed_test")

    class Suite(module.TestDistBackend, module.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, name, pipe):
            if backend == "kvlane" and matches(name, GLOOS_WORDS):
                self.assertRaisesRegex = lambda kind, _: self.assertRaises(kind)
            if matches(name, GLOOS_NAME):
                module.BACKEND = "gloo"  # The group is made already.
            super().run_test(name, pipe)

    return Suite


@contextlib.contextmanager
def silenced():
    """Gives a file that has all the output of this process and of its children."""
    saved = os.dup(1), os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
        try:
            yield log
        finally:
            sys.stdout.flush()
            for descriptor, original in zip((1, 2), saved):
                os.dup2(original, descriptor)
                os.close(original)


def run_test(suite, name, ranks=RANKS):
    os.environ["WORLD_SIZE"] = ranks
    result = unittest.TestResult()
    with silenced() as log:
        suite(name).run(result)
        log.seek(0)
        output = log.read()
    if not result.wasSuccessful():
        return "failed", (result.errors + result.failures)[0][1] + output[-2000:]
    if not result.skipped:
        return "passed", ""
    reason = result.skipped[0][1]
    if "world size" in reason and ranks != MANY_RANKS:
        return run_test(suite, name, MANY_RANKS)
    return "skipped", reason


def run_backend(backend, patterns, folder):
    suite, results = load(backend, folder), {}
    for name in sorted(each for each in dir(suite) if each.startswith("test_")):
        if not matches(name, patterns):
            continue
        test = getattr(suite, name)
        if backend == "kvlane" and NAMES_A_BACKEND.search(
            getattr(test, "__unittest_skip_why__", "")
        ):
            test.__unittest_skip__ = False
        outcome, detail = results[name] = run_test(suite, name)
        print(f"{backend} {outcome} {name}", flush=True)
        if outcome == "failed":
            print(detail, file=sys.stderr, flush=True)
    Path(folder, "results").write_text(json.dumps(results))


def results_of(backend, patterns):
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=run_backend, args=(backend, patterns, folder))
        child.start()
        child.join()
        return json.loads(Path(folder, "results").read_text())


def kind_of_skip(reason):
    if re.search("cuda|gpu|accelerator", reason, re.IGNORECASE):
        return "It needs a GPU."
    if re.search("https://|flak", reason):
        return "PyTorch has disabled it."
    return "It names other backends." if re.search("(?i)gloo|mpi|nccl", reason) else reason


def report(results):
    """Whether kvlane did as well as Gloo."""
    print(f"\nPyTorch {torch.__version__}")
    for backend, tests in results.items():
        counts = collections.Counter(outcome for outcome, _ in tests.values())
        totals = ", ".join(f"{counts[each]} {each}" for each in ("passed", "failed", "skipped"))
        print(f"{backend}: {len(tests)} tests, {totals}")
        skips = (kind_of_skip(why) for outcome, why in tests.values() if outcome == "skipped")
        for reason, count in collections.Counter(skips).most_common():
            print(f"  {count:3} skipped: {reason}")
    gloo, ours = (results.get(backend, {}) for backend in BACKENDS)
    missed = [name for name in ours if ours[name][0] == "failed" and name not in gloo]
    if gloo and ours:
        passed = [name for name in gloo if gloo[name][0] == "passed"]
        both = [name for name in passed if ours[name][0] == "passed"]
        print(f"Of the {len(passed)} that pass on Gloo, {len(both)} pass on kvlane.")
        missed = [name for name in passed if name not in both]
        missed += [name for name in ours if (gloo[name][0], ours[name][0]) == ("skipped", "failed")]
    for name in missed:
        print(f"kvlane falls short in {name}")
    return not missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=BACKENDS, action="append", help="default: both")
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'test_all_reduce_*'")
    args = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)  # A child can't use its parent's pool of threads.
    importlib.import_module("torch.testing._internal.common_distributed")  # once for both
    results = {backend: results_of(backend, args.patterns) for backend in args.backend or BACKENDS}
    sys.exit(not report(results))


if __name__ == "__main__":
    main()
