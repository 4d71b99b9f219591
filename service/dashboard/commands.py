"""Shell commands to copy. Whatever a request holds stays one quoted word in them."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from fastapi import Request

from service.api.download import artifact_name
from workers.contract.job import Job

_KEY = '-H "Authorization: Bearer $ONNXKILN_API_KEY"'


def submit_command(request: Request, body: Mapping[str, Any]) -> str:
    content = ["-H 'Content-Type: application/json'", f"-d {shlex.quote(json.dumps(body))}"]
    return " \\\n  ".join([f"curl {_url(request, '/optimize')}", *_key(request), *content])


def download_commands(request: Request, job: Job) -> str:
    folder = artifact_name(job.request.model_id)
    fetch = [f"curl -fo {folder}.zip", *_key(request), _url(request, job.links.artifact or "")]
    return " \\\n  ".join(fetch) + f"\npython3 -m zipfile -e {folder}.zip {folder}\ncd {folder}"


def _key(request: Request) -> list[str]:
    return [_KEY] if request.app.state.home.settings.api_keys else []


def _url(request: Request, path: str) -> str:
    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", default).partition(",")[0].strip()

    seen = f"{forwarded('proto', request.url.scheme)}://{forwarded('host', request.url.netloc)}"
    return shlex.quote(str(request.app.state.home.settings.public_url or seen).rstrip("/") + path)
