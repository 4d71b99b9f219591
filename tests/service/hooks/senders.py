"""Webhooks as each sender writes them: each function gives the arguments of a POST."""

import base64
import hmac
import json
import uuid
from datetime import UTC, datetime
from urllib.parse import urlencode

from standardwebhooks import Webhook

SECRETS = {
    "huggingface": "the-hub's secret",
    "github": "github's geheimniß",
    "gitlab": "gitlab's geheimniß",
    "ci": "whsec_" + base64.b64encode(b"what a CI signs with, 32 bytes..").decode(),
}
SETTINGS = {f"ONNXKILN_WEBHOOK_SECRET_{name.upper()}": text for name, text in SECRETS.items()}
OTHER_SECRET = "whsec_" + base64.b64encode(b"nobody's").decode()
ZEROS = "0" * 40
MAIN = "refs/heads/main"


def new_commit(first="5"):
    return first + (uuid.uuid4().hex * 2)[:39]


def huggingface(commit, ref=MAIN, secret=SECRETS["huggingface"], kind="model", **fields):
    payload = {
        "event": {"action": "update", "scope": "repo.content"},
        "repo": {"type": kind, "name": "test/measured", "headSha": "f" * 40},
        "updatedRefs": [{"ref": ref, "oldSha": "e" * 40, "newSha": commit}],
        "webhook": {"id": "1", "version": 3},
    }
    return _post("huggingface", payload | fields, {"X-Webhook-Secret": secret})


def github(commit, ref=MAIN, secret=SECRETS["github"], event="push", form=False, **fields):
    payload = {"ref": ref, "after": commit, "repository": {"full_name": "Acme/App"}} | fields
    post = _post("github", payload, {"X-GitHub-Event": event, "X-GitHub-Delivery": new_commit()})
    if form:
        post["content"] = urlencode({"payload": post["content"]}).encode()
        post["headers"]["Content-Type"] = "application/x-www-form-urlencoded"
    if secret:
        digest = hmac.new(secret.encode(), post["content"], "sha256").hexdigest()
        post["headers"]["X-Hub-Signature-256"] = f"sha256={digest}"
    return post


def gitlab(commit, ref=MAIN, secret=SECRETS["gitlab"], kind="push", **fields):
    project = {"path_with_namespace": "acme/ml/app"}
    payload = {"object_kind": kind, "ref": ref, "after": commit, "project": project}
    headers = {"X-Gitlab-Token": secret and secret.encode(), "Idempotency-Key": new_commit()}
    return _post("gitlab", payload | fields, headers)


def ci(commit, secret=SECRETS["ci"], time=None, **fields):
    post = _post("ci", {"model_id": "test/measured", "revision": commit} | fields, {})
    if secret:
        name, time = f"msg_{commit}", time or datetime.now(UTC)
        post["headers"] |= {
            "webhook-id": name,
            "webhook-timestamp": str(int(time.timestamp())),
            "webhook-signature": Webhook(secret).sign(name, time, post["content"]),
        }
    return post


def _post(sender, payload, headers):
    headers = {name: value for name, value in headers.items() if value}
    return {
        "url": f"/webhooks/{sender}",
        "content": json.dumps(payload).encode(),
        "headers": {"Content-Type": "application/json", **headers},
    }
