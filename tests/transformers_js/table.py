"""Write transformers_js.json from the library itself."""

import json
from pathlib import Path

from onnxkiln_workers.targets.transformers_js import NEWEST, OLDEST, TABLE, VERSIONS
from tests.transformers_js.scripts import printed


def known():
    """By version, then by topic."""
    script = Path(__file__).with_suffix(".mjs").read_text()
    return {version: printed(script, version) for version in VERSIONS}


if __name__ == "__main__":
    old, new = known().values()
    table = {
        topic: {
            OLDEST: " ".join(sorted(set(old[topic]) & set(new[topic]))),
            NEWEST: " ".join(sorted(set(new[topic]) - set(old[topic]))),
        }
        for topic in new
    }
    TABLE.write_text(json.dumps(table, indent=2) + "\n")
