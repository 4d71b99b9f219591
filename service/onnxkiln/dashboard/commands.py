"""Shell commands to copy. Whatever a request holds stays one quoted word in them."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Request

from onnxkiln.api.jobs import artifact_name
from onnxkiln_workers.contract.job import Job

_KEY = '-H "Authorization: Bearer $ONNXKILN_API_KEY"'
_JSON = "-H 'Content-Type: application/json'"
_READ_ID = (
    "| python3 -c 'import json, sys; answer = json.load(sys.stdin); "
    """print(answer.get("id") or sys.exit(answer["detail"]))'"""
)
# Linux refuses a single argument of 128 KiB.
_MAX_ARGUMENT_BYTES = 100_000


def submit_command(request: Request, body: Mapping[str, Any], files: Sequence[str] = ()) -> str:
    """`files` are the names of samples to upload first, from the folder in which it is run."""
    start = [f"curl {_url(request, '/optimize')}", *_key(request), _JSON]
    if files:
        others = json.dumps({name: value for name, value in body.items() if name != "samples"})
        opening = shlex.quote(others.removesuffix("}") + ', "samples": "')
        data = f"""-d {opening}"$samples"'"}}'"""
        upload = _upload_command(request, files, body.get("text_column"))
        return f"samples=$({upload}) &&\n{_lines(*start, data)}"
    text = json.dumps(body)
    if len(text) > _MAX_ARGUMENT_BYTES:
        return _lines(*start, f"-d @- <<'END'\n{text}\nEND")
    return _lines(*start, f"-d {shlex.quote(text)}")


def _upload_command(request: Request, files: Sequence[str], text_column: str | None) -> str:
    # Within curl's own quotes, a comma or a semicolon is part of the name.
    names = (name.replace("\\", "\\\\").replace('"', '\\"') for name in files)
    parts = ["-F " + shlex.quote(f'files=@"{name}"') for name in names]
    if text_column:  # -F would read a name that starts with @ or < as a file's.
        parts.append("--form-string " + shlex.quote(f"text_column={text_column}"))
    return _lines(f"curl -sS {_url(request, '/samples')}", *_key(request), *parts, _READ_ID)


def download_commands(request: Request, job: Job) -> str:
    folder = f"{artifact_name(job.request.model_id)}-{job.id[:8]}"
    fetch = [f"curl -fo {folder}.zip", *_key(request), _url(request, job.links.artifact or "")]
    return _lines(*fetch) + f"\npython3 -m zipfile -e {folder}.zip {folder}\ncd {folder}"


def _lines(*parts: str) -> str:
    return " \\\n  ".join(parts)


def _key(request: Request) -> list[str]:
    return [_KEY] if request.app.state.deployment.settings.api_keys else []


def _url(request: Request, path: str) -> str:
    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", default).partition(",")[0].strip()

    seen = f"{forwarded('proto', request.url.scheme)}://{forwarded('host', request.url.netloc)}"
    return shlex.quote(
        str(request.app.state.deployment.settings.public_url or seen).rstrip("/") + path
    )
