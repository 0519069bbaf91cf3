"""`python -m tests.fuzz TARGET CASES [FIRST]` runs seeded cases under a cap on memory and time.

A target is a module here. Its `prepare(folder)` gives a function that runs one case and returns
"read" or "refused", or raises if the outcome is wrong.
"""

import faulthandler
import importlib
import json
import random
import resource
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import psutil

SPARE_MEMORY = 1 << 30
SECONDS_PER_CASE = 20


def main(target, cases, first=0):
    outcomes = Counter()
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as folder:
        run_case = importlib.import_module(f"tests.fuzz.{target}").prepare(Path(folder))
        cap = psutil.Process().memory_info().vms + SPARE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for seed in range(first, first + cases):
            faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
            try:
                outcomes[run_case(random.Random(seed))] += 1
            except Exception:
                outcomes["failed"] += 1
                if outcomes["failed"] <= 20:
                    print(f"Case {seed}: {traceback.format_exc(-2)[-700:]}", file=sys.stderr)
    print(json.dumps(outcomes))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
