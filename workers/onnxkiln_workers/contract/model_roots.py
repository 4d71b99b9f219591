"""Whether a path lies under the folders from which a service may read models."""

import os
from collections.abc import Sequence
from pathlib import Path

from onnxkiln_workers.contract.model_id import real_path


def within(path: Path, roots: Sequence[Path]) -> bool:
    return any(path.is_relative_to(root) for root in roots)


def link_that_leaves(folder: Path, roots: Sequence[Path]) -> Path | None:
    pending, seen = [folder], {folder}
    while pending:
        for parent, folders, files in os.walk(pending.pop()):
            for name in folders + files:
                entry = Path(parent, name)
                if not os.path.islink(entry):  # noqa: PTH114
                    continue
                target = real_path(entry)
                if not within(target, roots):
                    return entry
                if target not in seen:
                    seen.add(target)
                    pending.append(target)
    return None


def is_confined(folder: Path, roots: Sequence[Path]) -> bool:
    """For a real path: it, and the target of every link in it."""
    return within(folder, roots) and link_that_leaves(folder, roots) is None
