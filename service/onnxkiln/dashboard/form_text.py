"""Read what is typed into the form as free text: numbers, workloads and pasted samples.

Each reader raises ValueError with the message to show, and guesses at nothing.
"""

import math
import re
from typing import Any

from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.reporting.captions import plural

_NUMBER = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WORKLOAD = re.compile(
    r"(?P<name>.+):\s*(?:batch\s+(?P<batch>[0-9]{1,9})|(?P<lengths>[0-9]{1,9}(?:[ ,]+[0-9]{1,9})*))"
    r"(?:[ ,]+cache\s+(?P<cache>[0-9]{1,9}))?"
)
# As in 1,024 or 1 500 or 1, 024: one number, or two?
_THOUSANDS = re.compile(r"\b([0-9]{1,3})(?:[ ,.]|, (?=0))([0-9]{3})\b")
_WORKLOAD_IN_NAME = re.compile(r":\s*(batch\s+)?[0-9]+[ ,;]")


def numbered_lines(text: str) -> dict[int, str]:
    """Those that are not blank, by their number in the field."""
    # Not `splitlines`, which also breaks at characters that a text may hold.
    lines = enumerate(re.split(r"\r\n?|\n", text), 1)
    return {position: line.strip() for position, line in lines if line.strip()}


def read_number(text: str, most: float, span: str) -> float:
    if _NUMBER.fullmatch(text) and (number := float(text)) <= most and math.isfinite(number):
        return number
    commas = " Write decimals with a point, and thousands without a comma." if "," in text else ""
    raise ValueError(f"Enter a number {span}.{commas}")


def read_workloads(text: str) -> list[dict[str, Any]]:
    return [_read_workload(position, line) for position, line in numbered_lines(text).items()]


def _read_workload(position: int, line: str) -> dict[str, Any]:
    shape = line.rpartition(":")[2]
    if unclear := _THOUSANDS.search(shape):
        first, second = unclear.groups()
        if shape[: unclear.start()].rstrip().endswith(("batch", "cache")):
            raise ValueError(f"Line {position} has {unclear[0]!r}. Write '{first}{second}'.")
        raise ValueError(
            f"Line {position} has {unclear[0]!r}, which could be one number or two. Write "
            f"'{first}{second}' for one, or '{first}, {int(second)}' for two rows."
        )
    if not (parts := _WORKLOAD.fullmatch(line)):
        advice = "Write a name, a colon and the lengths, such as 'padded: 128, 64'."
        raise ValueError(f"Line {position} is not a workload. {advice}")
    if _WORKLOAD_IN_NAME.search(parts["name"]):
        raise ValueError(f"Line {position} holds several workloads. Give each a line of its own.")
    workload: dict[str, Any] = {"name": parts["name"].strip()}
    if parts["batch"]:
        workload["batch_size"] = int(parts["batch"])
    else:
        workload["lengths"] = [int(n) for n in re.findall("[0-9]+", parts["lengths"])]
    if parts["cache"]:
        workload["cache_length"] = int(parts["cache"])
    return workload


def workload_line(workload: Workload) -> str:
    rows = ", ".join(map(str, workload.lengths or ())) or f"batch {workload.batch_size}"
    cache = f" cache {workload.cache_length}" if workload.cache_length else ""
    return f"{workload.name}: {rows}{cache}"


def read_texts(text: str) -> list[Any]:
    """Texts, or pairs of them."""
    rows = {position: line.split("\t") for position, line in numbered_lines(text).items()}
    width = min(len(rows[min(rows)]), 2)
    for position, texts in rows.items():
        if len(texts) != width:
            found = f"Line {position} has {plural(len(texts), 'text')}, not {width}."
            advice = "Write every line as one text, or every line as two with a tab between them."
            raise ValueError(f"{found} {advice}")
    return [texts if width == 2 else texts[0] for texts in rows.values()]
