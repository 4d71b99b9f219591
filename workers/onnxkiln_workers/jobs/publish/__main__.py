"""One push of a service. It ends when its standard input closes.

The Hub's client cannot be interrupted and logs signed URLs, so it gets a process of its own.
"""

import os
import sys
import threading
from typing import Any

import huggingface_hub as hf
import requests

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.jobs.publish.admission import TOKEN
from onnxkiln_workers.jobs.publish.destination import Destination
from onnxkiln_workers.jobs.publish.faults import PushFailed
from onnxkiln_workers.jobs.publish.orders import PushOrder, PushResult
from onnxkiln_workers.jobs.publish.push import push_in_turn, read_artifact

# To connect, and between two signs of life. The Hub may take minutes over a large commit.
_TIMEOUT_SECONDS = (10, 300)


class _Session(requests.Session):
    def request(self, *arguments: Any, **options: Any) -> requests.Response:
        options["timeout"] = options.get("timeout") or _TIMEOUT_SECONDS
        return super().request(*arguments, **options)


def carry_out(order: PushOrder) -> PushResult:
    to = Destination(order.repository, order.token, TOKEN)
    try:
        artifact = read_artifact(order.folder)
        return PushResult(pushed=push_in_turn(artifact, to, order.overtaken, order.ref))
    except PushFailed as error:
        final = error.retry == "never"
        return PushResult(error=error.message, final=final, wait_seconds=error.wait_seconds)
    except KilnError as error:
        message = error.message.replace(str(order.folder), "What the service has stored")
        return PushResult(error=message, final=True)


def main() -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    order = PushOrder.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=end_with_parent, daemon=True).start()
    if not hf.constants.HF_HUB_OFFLINE:
        hf.configure_http_backend(_Session)
    order.answer.write_text(carry_out(order).model_dump_json(), "utf-8")


if __name__ == "__main__":
    main()
