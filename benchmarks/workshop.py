"""The folder that holds each contender's environment, builds and log, and the processes in it."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import cases
from benchmarks.contenders import EARLIER, OWN, PEERS, PLAIN, PLAIN_IN_LOADER, Contender, entrants
from benchmarks.environments import python_with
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
    without: tuple[Contender, ...] = ()
    earlier: Path | None = None  # the root of another version's builds

    def entrants(self, row: Row) -> list[Contender]:
        chosen = [each for each in entrants(row, self.provider) if each not in self.without]
        return [*chosen, EARLIER] if self.earlier and self.is_built(EARLIER, row) else chosen

    def folder(self, contender: Contender, row: Row) -> Path:
        if contender is PLAIN or contender.builder is None:
            return self.root / row.model.name / "plain"
        parts = (contender.builder, row.precision, self.provider)
        root = self.earlier if contender is EARLIER else self.root
        return root / row.model.name / "-".join(p for p in parts if p not in ("fp32", CPU))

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

    def make_cases(self, row: Row) -> None:
        plain = self.folder(PLAIN, row)
        if not cases.path(plain).exists():
            self._run(
                Contender("cases", None, packages=cases.packages_for(row.model)),
                "cases",
                row,
                plain,
            )

    def accuracy(self, contender: Contender, row: Row) -> dict[str, float]:
        """Measured once for each build, and kept in it. At full precision there is none."""
        if row.precision == "fp32" or contender in (PLAIN, PLAIN_IN_LOADER):
            return {}
        plain, folder = self.folder(PLAIN, row), self.folder(contender, row)
        record = folder / "accuracy.json"
        if not record.exists():
            self._run(contender, "accuracy", row, contender.engine, plain, folder, record)
        return json.loads(record.read_text())

    def load(self, contender: Contender, row: Row) -> subprocess.Popen:
        folder = self.folder(contender, row)
        if row.new_tokens:
            return self._start(
                contender, "serve", row, contender.generator or contender.engine, folder
            )
        graph = folder / row.graph(merged=contender not in PEERS)
        return self._start(contender, "serve", row, contender.engine, graph)

    def _run(self, contender: Contender, module: str, row: Row, *arguments: object) -> None:
        with self._start(contender, module, row, *arguments) as process:
            if process.wait():
                log = self._log(contender)
                raise Failure(f"{contender.name} failed on {row.title} ({module}); see {log}.")

    def _start(
        self, contender: Contender, module: str, row: Row, *arguments: object
    ) -> subprocess.Popen:
        is_our_job = module == "build" and contender in OWN
        python = sys.executable if is_our_job else self._python(contender)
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
        return python_with(contender.packages, self.root / "environments")
