"""The mock Hub's repositories that have a history, and the routes that write to them.

Requests and answers are those of `HfApi.create_commit` and `lfs_upload` in huggingface_hub.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from fnmatch import fnmatch

import yaml

from tests.service.hooks.senders import new_commit

# The Hub's own .gitattributes names these, among others; it takes no larger file without LFS.
LFS_SUFFIXES, MAX_PLAIN_BYTES = (".onnx", ".safetensors", ".bin"), 10 << 20
PART_BYTES = 8 << 20
_REPO = r"(?P<name>[\w.-]+/[\w.-]+?)"
_ROUTES = {
    "whoami": "GET /api/whoami-v2",
    "create": "POST /api/repos/create",
    "validate": "POST /api/validate-yaml",
    "info": f"GET /api/models/{_REPO}(?:/revision/(?P<revision>.+))?",
    "tree": f"GET /api/models/{_REPO}/tree/(?P<revision>[^/]+)(?:/(?P<path>.+))?",
    "log": f"GET /api/models/{_REPO}/commits/(?P<revision>.+)",
    "resolve": f"(?:GET|HEAD) /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
    "may_write": f"GET /api/models/{_REPO}/auth-check/write",
    "preupload": f"POST /api/models/{_REPO}/preupload/main",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "commit": f"POST /api/models/{_REPO}/commit/main",
    "put": r"PUT /storage/(?P<oid>\w+)/(?P<part>\d+)",
    "complete": r"POST /storage/(?P<oid>\w+)",
}
_WRITING = ("may_write", "preupload", "batch", "commit")


@dataclass
class Account:
    name: str
    role: str = "write"


@dataclass
class Commit:
    id: str
    title: str
    files: dict


@dataclass
class History:
    private: bool = False
    commits: list = field(default_factory=list)
    moved_to: str | None = None

    @property
    def head(self):
        return self.commits[-1].id

    @property
    def files(self):
        return self.commits[-1].files

    def add(self, changes, title="By someone else"):
        """None deletes a file."""
        files = (self.files if self.commits else {}) | changes
        kept = {path: content for path, content in files.items() if content is not None}
        self.commits.append(Commit(new_commit(), title, kept))
        return self.head


class Refusal(Exception):
    def __init__(self, status, message="", code=None):
        self.answer = status, {"X-Error-Message": message, "X-Error-Code": code or ""}, b"{}"


@dataclass
class CommitApi:
    url: str
    accounts: dict = field(default_factory=dict)  # By token.
    repos: dict = field(default_factory=dict)  # By name, in lower case.
    stored: dict = field(default_factory=dict)  # LFS objects, by hash.
    # By route: what the next requests meet. A status, a status with headers, "lose" to do the
    # work and send no answer, or a function to call first.
    faults: dict = field(default_factory=dict)
    # Called with a repository's name and its old and new commit, before the commit is answered.
    on_commit: object = None
    xet: object = None  # The storage that takes large files in place of LFS, if a client can.
    _parts: dict = field(default_factory=dict)
    _turn: threading.Lock = field(default_factory=threading.Lock)

    def repo(self, name, files=None, private=False):
        history = self.repos[name.lower()] = History(private)
        history.add({".gitattributes": b"*.onnx filter=lfs\n", **(files or {})}, "initial commit")
        return history

    def answer(self, method, path, token, body):
        """(status, headers, body); "lose"; or None if the request is not for this API."""
        routes = ((name, re.fullmatch(p, f"{method} {path}")) for name, p in _ROUTES.items())
        route, found = next(((name, found) for name, found in routes if found), (None, None))
        parts = found.groupdict() if found else {}
        if not found or (method in ("GET", "HEAD") and not self._knows(parts.get("name"))):
            return None
        fault = self.faults[route].pop(0) if self.faults.get(route) else None
        if callable(fault):
            fault()
        elif isinstance(fault, int | tuple):
            return *(fault if isinstance(fault, tuple) else (fault, {})), b"{}"
        try:
            if "name" in parts:
                parts["repo"] = self._admit(parts["name"], token, route in _WRITING)
            answer = getattr(self, f"_{route}")(token=token, body=body, **parts)
        except Refusal as refusal:
            return refusal.answer
        if fault == "lose":
            return fault
        return answer if isinstance(answer, tuple) else (200, {}, json.dumps(answer).encode())

    def _knows(self, name):
        return name is None or name.lower() in self.repos

    def _account(self, token):
        if token not in self.accounts:
            raise Refusal(401, "Invalid credentials in Authorization header")
        return self.accounts[token]

    def _admit(self, name, token, writing):
        repo, account = self.repos.get(name.lower()), self.accounts.get(token)
        owns = account and account.name == name.lower().partition("/")[0]
        if repo is None or (repo.private and not owns):
            raise Refusal(404 if account else 401, "Repository not found", "RepoNotFound")
        if writing and not (self._account(token).role == "write" and owns):
            raise Refusal(403, "Forbidden: pass `create_pr=1` to create a Pull Request")
        return repo

    def _whoami(self, token, **_):
        account = self._account(token)
        return {"name": account.name, "orgs": [], "auth": {"accessToken": {"role": account.role}}}

    def _may_write(self, **_):
        return {}

    def _create(self, token, body, **_):
        asked, account = json.loads(body), self._account(token)
        name = f"{asked['organization']}/{asked['name']}"
        if account.role != "write" or account.name != asked["organization"].lower():
            raise Refusal(403, "You don't have the rights to create a model under this namespace")
        status = 409 if name.lower() in self.repos else 200
        if status == 200:
            self._tell(name, None, self.repo(name, private=asked.get("private", False)).head)
        return status, {}, json.dumps({"url": f"{self.url}/{name}"}).encode()

    def _validate(self, body, **_):
        card = json.loads(body)["content"]
        metadata = yaml.safe_load(card.split("---")[1]) if card.startswith("---") else {}
        if " " in metadata.get("license", ""):
            return 400, {}, json.dumps({"errors": [{"message": '"license" is unknown'}]}).encode()
        return {}

    def _info(self, name, repo, revision, **_):
        commit = _at(repo, revision)
        files = [{"rfilename": path, "size": len(data)} for path, data in commit.files.items()]
        return {"id": repo.moved_to or name, "sha": commit.id, "siblings": files}

    def _tree(self, repo, revision, path, **_):
        files = _at(repo, revision).files
        return [_entry(one, data) for one, data in files.items() if one.startswith(path or "")]

    def _log(self, repo, revision, **_):
        until = repo.commits.index(_at(repo, revision))
        about = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return [{"id": one.id, "title": one.title} | about for one in repo.commits[until::-1]]

    def _resolve(self, repo, revision, path, **_):
        commit = _at(repo, revision)
        if path not in commit.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        content = commit.files[path]
        return 200, {"X-Repo-Commit": commit.id, "ETag": f'"{_oid(path, content)}"'}, content

    def _preupload(self, repo, body, **_):
        asked = json.loads(body)
        ignored = (asked.get("gitIgnore") or repo.files.get(".gitignore", b"").decode()).split("\n")
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if _is_lfs(path, size) else "regular",
                "shouldIgnore": any(fnmatch(path, pattern) for pattern in ignored),
                "oid": _oid(path, repo.files[path]) if path in repo.files else None,
            }
            for path, size in ((file["path"], file["size"]) for file in asked["files"])
        ]
        return {"files": files}

    def _batch(self, body, **_):
        objects = json.loads(body)["objects"]
        if self.xet and "xet" in json.loads(body)["transfers"]:
            return {"transfer": "xet", "objects": objects}
        for one in (one for one in objects if one["oid"] not in self.stored):
            place, count = f"{self.url}/storage/{one['oid']}", -(-one["size"] // PART_BYTES)
            parts = {str(n): f"{place}/{n}?Signature=signed" for n in range(1, count + 1)}
            upload = {"href": place, "header": {"chunk_size": str(PART_BYTES), **parts}}
            one["actions"] = {"upload": upload if count > 1 else {"href": parts["1"]}}
        return {"transfer": "basic", "objects": objects}

    def _put(self, oid, part, body, **_):
        self._parts[oid, int(part)] = body
        if hashlib.sha256(body).hexdigest() == oid:
            self.stored[oid] = body
        return 200, {"ETag": part}, b""

    def _complete(self, oid, body, **_):
        content = b"".join(self._parts[oid, int(p["etag"])] for p in json.loads(body)["parts"])
        assert hashlib.sha256(content).hexdigest() == oid
        self.stored[oid] = content
        return {}

    def _commit(self, name, repo, body, **_):
        header, *lines = map(json.loads, body.splitlines())
        with self._turn:
            before = repo.head
            if header["value"].get("parentCommit", before) != before:
                raise Refusal(412, "A commit has happened since. Please refresh and try again.")
            changes = {line["value"]["path"]: self._content(repo, **line) for line in lines}
            after = repo.add(changes, header["value"]["summary"])
        self._tell(name, before, after)
        return {"commitOid": after, "commitUrl": f"{self.url}/{name}/commit/{after}"}

    def _content(self, repo, key, value):
        if key == "deletedFile" and value["path"] in repo.files:
            return None
        if key == "lfsFile" and value["oid"] in self.stored:
            return self.stored[value["oid"]]
        if key == "lfsFile" and self.xet and (sent := self.xet.find(value["oid"], value["size"])):
            return sent
        content = base64.b64decode(value.get("content", ""))
        if key == "file" and not _is_lfs(value["path"], len(content)):
            return content
        raise Refusal(400, f"{key} is not possible for {value['path']}")

    def _tell(self, name, before, after):
        if self.on_commit:
            self.on_commit(name, before, after)


def _at(repo, revision):
    wanted = repo.head if revision in (None, "main") else revision
    for commit in repo.commits:
        if commit.id == wanted:
            return commit
    raise Refusal(404, "Invalid rev id", "RevisionNotFound")


def _is_lfs(path, size):
    return size > MAX_PLAIN_BYTES or (size > 0 and path.endswith(LFS_SUFFIXES))


def _blob(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def _oid(path, content):
    return hashlib.sha256(content).hexdigest() if _is_lfs(path, len(content)) else _blob(content)


def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": _oid(path, content)}
    if _is_lfs(path, len(content)):  # Git has a pointer to it.
        lfs = {"oid": entry["oid"], "size": len(content), "pointerSize": 130}
        entry |= {"oid": _blob(json.dumps(lfs).encode()), "lfs": lfs}
    return entry
