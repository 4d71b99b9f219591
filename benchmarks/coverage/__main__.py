"""Try every model type of transformers 5, and write the page: `... PAGE [TYPE ...]`."""

import sys
from pathlib import Path

from benchmarks.coverage.page import write_page
from benchmarks.coverage.sweep import all_types, sweep
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit

results = []
for result in sweep(sys.argv[2:] or all_types(), cpu_limit()):
    results.append(result)
    print(len(results), result["type"], result.get("reason", "parity"), flush=True)
write_page(Path(sys.argv[1]), results)
