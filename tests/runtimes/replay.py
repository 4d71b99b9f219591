"""Replay recorded calls under whichever onnxruntime is first on the path; print what came of each.

It imports nothing of the project, which needs a newer release.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime

RIGHT, REFUSED = "right", "does not load"


def outcome(path, calls, bound):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception:
        return REFUSED
    for name, feed, expected in calls:
        try:
            outputs = session.run(None, feed)
        except Exception as error:
            return f"{name}: {str(error)[-200:]}"
        for found, wanted in zip(outputs, expected, strict=True):
            if found.shape != wanted.shape:
                return f"{name}: its shape is {found.shape}, not {wanted.shape}"
            error = np.abs(found - wanted).max(initial=0) / np.abs(wanted).max(initial=1e-9)
            if not error <= bound:
                return f"{name}: off by {error:.2g}"
    return RIGHT


if __name__ == "__main__":
    recordings = sorted(Path(sys.argv[1]).glob("*.pickle"))
    found = {path.stem: outcome(*pickle.loads(path.read_bytes())) for path in recordings}
    print(json.dumps({"version": onnxruntime.__version__, "outcomes": found}))
