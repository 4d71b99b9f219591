"""Who loads an artifact: the targets' names, onnxruntime's releases, and the report's account."""

import re
from typing import Literal

from pydantic import BaseModel, Field

TargetName = Literal["onnxruntime", "onnx", "transformers.js", "genai"]
# Releases of onnxruntime 1.x go by their minor number. Older ones than this are not tested.
OLDEST_RELEASE = 20


def parse_release(text: object) -> str:
    """As `1.20` or `1.23.2`."""
    if not isinstance(text, str):
        raise ValueError('Write the release in quotes, as "1.20": as a number it would be 1.2.')
    found = re.fullmatch(r"v?1\.(\d{1,3})(?:\.(\d{1,2}))?", text.strip(), re.ASCII)
    if not found:
        raise ValueError(f"{text[:80]!r} is no release of onnxruntime. Write it as 1.20 or 1.23.2.")
    minor, patch = int(found[1]), int(found[2] or 0)
    if minor < OLDEST_RELEASE:
        raise ValueError(
            f"Releases before 1.{OLDEST_RELEASE} are not tested. Give 1.{OLDEST_RELEASE} or a "
            "later one, or ask for the target onnx, which uses standard operators alone."
        )
    return f"1.{minor}.{patch}" if patch else f"1.{minor}"


def minor_of(release: str) -> int:
    return int(release.split(".")[1])


class RuntimeCheck(BaseModel):
    """A check in the runtime that the artifact is made for. Passed lines are in `parity`."""

    runtime: str = Field(examples=["onnxruntime 1.20.0"])
    done: bool
    passed: bool | None = Field(None, description="Null if it was not done.")
    reason: str | None = Field(None, description="Why it was not done, or what failed.")


class TargetReport(BaseModel):
    name: TargetName
    costs: list[str] = Field([], description="What the artifact gives up to suit this target.")
    checks: list[RuntimeCheck] = []
    install: str = Field("", description="The command that installs what the snippet needs.")
    language: Literal["python", "javascript"] = Field("python", description="Of the snippet.")
