"""The folder that holds each contender's environment, builds and log, and the processes in it."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import time
import venv
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import OURS, PEERS, PLAIN, Contender
from benchmarks.table import CPU, ROWS, Row

ROOT = Path(__file__).parents[1]
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OLIVE_DISABLE_TELEMETRY": "1",
    "CI": "1",  # anywhere else, Olive logs a heartbeat before it reads its opt-out
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
# Written last, so a build that was cut short has neither.
BUILT, FAILED = "cost.json", "failed"


class Failure(Exception):
    """A contender could not build or run a model; its log says why."""


@dataclass(frozen=True)
class Workshop:
    root: Path
    provider: str

    def folder(self, contender: Contender, row: Row) -> Path:
        if contender is PLAIN or contender.builder is None:
            return self.root / row.model.name / "plain"
        parts = (contender.builder, row.precision, self.provider)
        return self.root / row.model.name / "-".join(p for p in parts if p not in ("fp32", CPU))

    def is_built(self, contender: Contender, row: Row) -> bool:
        return (self.folder(contender, row) / BUILT).exists()

    def has_failed(self, contender: Contender, row: Row) -> bool:
        return (self.folder(contender, row) / FAILED).exists()

    def build(self, contender: Contender, row: Row) -> None:
        """A finished build is kept; one that failed is tried again."""
        self._python(contender)
        if self.is_built(contender, row):
            return
        folder = self.folder(contender, row)
        try:
            cost = self.build_into(folder, contender, row)
        except Failure:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / FAILED).touch()
            raise
        (folder / BUILT).write_text(json.dumps(cost))

    def build_into(self, folder: Path, contender: Contender, row: Row) -> dict[str, float]:
        """The seconds and peak bytes that it took."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        start = time.perf_counter()
        self._run(contender, "build", row, contender.builder, self.folder(PLAIN, row), folder)
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "bytes": int((folder / "peak_bytes").read_text())}

    def accuracy(self, contender: Contender, row: Row) -> dict[str, float]:
        """Measured once for each build, and kept in it."""
        folder = self.folder(contender, row)
        record = folder / "accuracy.json"
        if not record.exists():
            self._run(contender, "accuracy", row, self.folder(PLAIN, row), folder, record)
        return json.loads(record.read_text())

    def load(self, contender: Contender, row: Row) -> subprocess.Popen:
        graph = self.folder(contender, row) / row.graph(merged=contender in (PLAIN, OURS))
        return self._start(contender, "serve", row, contender.engine, graph)

    def _run(self, contender: Contender, module: str, row: Row, *arguments: object) -> None:
        with self._start(contender, module, row, *arguments) as process:
            if process.wait():
                log = self._log(contender)
                raise Failure(f"{contender.name} failed on {row.title} ({module}); see {log}.")

    def _start(
        self, contender: Contender, module: str, row: Row, *arguments: object
    ) -> subprocess.Popen:
        # One tokenizer and one runtime judge everyone's accuracy.
        python = sys.executable if module == "accuracy" else self._python(contender)
        command = [python, "-m", f"benchmarks.{module}"]
        with self._log(contender).open("a") as log:
            return subprocess.Popen(
                [*command, str(ROWS.index(row)), self.provider, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | NO_TELEMETRY,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if module == "serve" else log,
                stderr=log,
                text=True,
            )

    def _log(self, contender: Contender) -> Path:
        return self.root / f"{contender.name}.log"

    def _python(self, contender: Contender) -> str:
        """A peer's virtual environment lies over ours: torch and onnxruntime are the same."""
        if contender not in PEERS:
            return sys.executable
        home = self.root / "environments" / contender.name.replace(" ", "-")
        python, record = str(home / "bin" / "python"), home / "packages.json"
        if not record.exists() or json.loads(record.read_text()) != list(contender.packages):
            venv.create(home, clear=True, symlinks=True)
            own = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
            (own / "beneath.pth").write_text("\n".join(site.getsitepackages()))
            if contender.packages:
                install = ["install", "--quiet", "--no-compile", "--no-warn-conflicts"]
                subprocess.run([python, "-m", "pip", *install, *contender.packages], check=True)
            record.write_text(json.dumps(contender.packages))
        return python
