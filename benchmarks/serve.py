"""Hold one contender loaded, and time it on request: `serve ROW_NUMBER PROVIDER ENGINE PATH`.

A line on standard input is `[feed.npz, runs, output.npy or null]`; the answer lists seconds.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.table import ROWS


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print
    number, provider, engine, path = sys.argv[1:]
    load = import_module(f"benchmarks.engines.{engine}").load
    bind = load(ROWS[int(number)], provider, Path(path))
    bound = {}
    for line in sys.stdin:
        feed, runs, output = json.loads(line)
        if feed not in bound:
            bound[feed] = bind(dict(np.load(feed)))
        (run, result), seconds = bound[feed], []
        for _ in range(runs):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        if output:
            np.save(output, result())
        print(json.dumps(seconds), file=answers, flush=True)


if __name__ == "__main__":
    main()
