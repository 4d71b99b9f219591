"""Many clients at once: some read jobs as fast as they are answered, others follow events.

They use the standard library's client, which leaves the most of a small machine to the service.
"""

import json
import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException

_PATIENCE_SECONDS = 120


@dataclass
class Crowd:
    port: int
    key: str
    seconds: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    open_streams: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    stop: threading.Event = field(default_factory=threading.Event)

    def read_jobs(self, pool: ThreadPoolExecutor, clients: int, job_ids: Sequence[str]) -> None:
        for seed in range(clients):
            pool.submit(self._guarded, self._read, random.Random(seed), job_ids)

    def follow(self, pool: ThreadPoolExecutor, job_ids: Sequence[str]) -> None:
        """Returns when every stream has been answered."""
        for job_id in job_ids:
            pool.submit(self._guarded, self._follow, job_id)
        for _ in job_ids:
            if not self.open_streams.acquire(timeout=_PATIENCE_SECONDS):
                raise TimeoutError(f"An event stream did not open: {self.errors[:3]}")

    def _read(self, connection: HTTPConnection, dice: random.Random, ids: Sequence[str]) -> None:
        while not self.stop.is_set():
            job_id, start = dice.choice(ids), time.perf_counter()
            body = self._get(connection, f"/jobs/{job_id}").read()
            self.seconds.append(time.perf_counter() - start)
            if json.loads(body)["id"] != job_id:
                raise ValueError("the answer is another job")

    def _follow(self, connection: HTTPConnection, job_id: str) -> None:
        response = self._get(connection, f"/jobs/{job_id}/events")
        self.open_streams.release()
        events = [json.loads(line[5:]) for line in response if line.startswith(b"data:")]
        if [event["id"] for event in events] != list(range(1, len(events) + 1)):
            raise ValueError("an event is missing or repeated")
        if not (events and events[-1].get("job", {}).get("finished_at")):
            raise ValueError("the stream closed before its job ended")

    def _get(self, connection: HTTPConnection, path: str):
        connection.request("GET", path, headers={"Authorization": f"Bearer {self.key}"})
        response = connection.getresponse()
        if response.status != 200:
            raise HTTPException(f"{path} was answered with {response.status}")
        return response

    def _guarded(self, work, *arguments) -> None:
        try:
            with closing(HTTPConnection("127.0.0.1", self.port, _PATIENCE_SECONDS)) as connection:
                work(connection, *arguments)
        except Exception as error:
            self.errors.append(repr(error))
