"""What is said about an artifact's target: what it needs, what it cost, where it was checked."""

import re
import shlex

from onnxkiln_workers.contract.report import Report, RewriteReport
from onnxkiln_workers.contract.targets import TargetName

TITLES: dict[TargetName, str] = {
    "onnxruntime": "ONNX Runtime",
    "onnx": "standard ONNX",
    "transformers.js": "transformers.js",
    "genai": "onnxruntime-genai",
}
IN_OPTIMUM = (
    "Optimum loads it too, after pip install optimum-onnx. It is slower, and has beam search and "
    "the other settings of transformers."
)
# By the module that a snippet imports.
_PACKAGES = {
    "openvino": "openvino",
    "optimum": "optimum-onnx",
    "transformers": "transformers",
    "tokenizers": "tokenizers",
    "PIL": "pillow",
}


def target_of(report: Report | RewriteReport) -> TargetName:
    return report.target.name if report.target else "onnxruntime"


def packages(report: Report) -> list[str]:
    """What a Python snippet imports beside onnxruntime."""
    imported = re.findall(r"^(?:from|import) (\w+)", report.usage or "", re.MULTILINE)
    later = {"transformers": "transformers>=5"} if report.source.exporter == "traced" else {}
    found = [package for module, package in (_PACKAGES | later).items() if module in imported]
    # transformers needs it for a chat template, and only PyTorch would bring it along.
    has_template = "transformers" in imported and "apply_chat_template" in (report.usage or "")
    return [*found, "jinja2"] if has_template and "optimum" not in imported else found


def pip_command(report: Report) -> str:
    assert report.requires is not None
    gpu, found = "-gpu" * (report.requires.provider == "cuda"), packages(report)
    runtime = (
        [] if "openvino" in found else [f"onnxruntime{gpu}>={report.requires.min_onnxruntime}"]
    )
    return shlex.join(["pip", "install", *runtime, *found])


def runs_on(report: Report | RewriteReport) -> str:
    """Empty for a run without an artifact."""
    if (requires := report.requires) is None:
        return ""
    runtime = f"onnxruntime {requires.min_onnxruntime} or later"
    match target_of(report):
        case "onnx":
            opset = requires.opsets.get("ai.onnx")
            return f"any ONNX runtime{f' with opset {opset}' if opset else ''}, such as {runtime}"
        case "transformers.js" | "genai" as name:
            return TITLES[name]
    return runtime


def checked_in(report: Report | RewriteReport) -> str:
    """A check that failed or was not done has a note instead."""
    checks = report.target.checks if report.target else []
    return ", ".join(each.runtime for each in checks if each.passed)


def costs(report: Report | RewriteReport) -> list[str]:
    return report.target.costs if report.target else []
