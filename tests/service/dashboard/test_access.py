"""Who is let in, with keys and without. The names here are only ever sent as headers."""

import time

import pytest
from pydantic import SecretStr

from onnxkiln.api import auth
from tests.service.processes import assert_problem, serving

BODY = {"model_id": "test/model"}
KEY = "first-key"


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("keyless"),
        "--workers=0",
        ONNXKILN_ALLOWED_HOSTS="Kiln.example,*.lab.example",
        ONNXKILN_PUBLIC_URL="https://public.example:8443",
    ) as service:
        yield service.http


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    keys = f"{KEY},second-key"
    with serving(tmp_path_factory.mktemp("keyed"), "--workers=0", ONNXKILN_API_KEYS=keys) as up:
        yield up.http


def sign_in(http, key=KEY, headers=None, **fields):
    response = http.post("/ui/sign-in", data={"key": key, **fields}, headers=headers)
    http.cookies.clear()
    return response


def session(http, key=KEY):
    return {"Cookie": sign_in(http, key).headers["set-cookie"].partition(";")[0]}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Host": "localhost:8000", "Origin": "http://localhost:8000"},
        {"Host": "[::1]:8000"},
        {"Host": "onnxkiln:8000"},
        {"Host": "kiln.tools.svc.cluster.local"},
        {"Host": "KILN.example", "Origin": "https://kiln.example"},
        {"Host": "gpu.lab.example:8000"},
        {"Host": "public.example:8443"},
        {"Origin": "https://public.example:8443"},
        {"Origin": "http://proxy.example", "X-Forwarded-Host": "proxy.example"},
        {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_without_keys_programs_proxies_and_our_own_pages_are_let_in(keyless, headers):
    assert keyless.post("/optimize", json=BODY, headers=headers).status_code == 202


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://other.example"}, "cross_site_request"),
        ({"Origin": "null"}, "cross_site_request"),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, "cross_site_request"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, "cross_site_request"),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, "cross_site_request"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "host_not_allowed"),
        ({"Host": "other.example", "X-Forwarded-Host": "localhost"}, "host_not_allowed"),
        ({"Host": "localhost.other.example"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.other.example"}, "host_not_allowed"),
        ({"Host": "notkiln.example"}, "host_not_allowed"),
        ({"Host": "[broken"}, "host_not_allowed"),
    ],
)
def test_without_keys_another_site_can_neither_start_nor_read_jobs(keyless, headers, code):
    before = keyless.get("/jobs").json()
    assert_problem(keyless.post("/optimize", json=BODY, headers=headers), 403, code)
    assert_problem(keyless.get("/jobs", headers=headers), 403, code)
    assert keyless.post("/", data=BODY, headers=headers).status_code == 403
    assert keyless.get("/", headers=headers).status_code == 403
    assert keyless.get("/jobs").json() == before


def test_a_link_from_another_site_opens_a_page_but_its_form_starts_nothing(keyless):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert keyless.get("/", headers=headers).status_code == 200
    assert keyless.post("/", data=BODY, headers=headers).status_code == 403


def test_health_checks_answer_to_any_name(keyless):
    assert keyless.get("/readyz", headers={"Host": "other.example"}).status_code == 200


@pytest.mark.parametrize("path", ["/", "/docs", "/jobs", "/ui/jobs/none", "/ui/static/kiln.svg"])
def test_every_answer_forbids_inline_script_framing_and_embedding(keyless, path):
    headers = keyless.get(path).headers
    policy = headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert headers["cross-origin-resource-policy"] == "same-origin"


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *(("GET", path) for path in ("/", "/ui/jobs/a", "/ui/jobs/a/graph", "/ui/netron/")),
        *(("GET", path) for path in ("/ui/jobs/a/graphs/model.onnx", "/ui/history", "/ui/compare")),
        *(("POST", f"/ui/jobs/a/{action}") for action in ("again", "cancel", "delete")),
        ("POST", "/"),
    ],
)
def test_with_keys_every_page_leads_to_the_sign_in(keyed, method, path):
    assert keyed.request(method, path).headers["location"].startswith("/ui/sign-in")


def test_the_cookie_is_hidden_from_scripts_and_holds_no_key(keyed):
    cookie = sign_in(keyed).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    assert KEY not in cookie and "Secure" not in cookie
    over_tls = {"Origin": "https://kiln.example", "Host": "kiln.example"}
    assert "Secure" in sign_in(keyed, headers=over_tls).headers["set-cookie"]


@pytest.mark.parametrize("key", ["", "first", "ключ"])
def test_a_wrong_key_gets_no_cookie(keyed, key):
    response = sign_in(keyed, key)
    assert (response.status_code, "set-cookie" in response.headers) == (401, False)


@pytest.mark.parametrize("target", ["//other.example", "https://other.example", "/\\other.example"])
def test_signing_in_never_leads_to_another_site(keyed, target):
    assert sign_in(keyed, next=target).headers["location"] == "/"


def test_a_session_counts_only_from_our_own_pages_and_a_key_from_anywhere(keyed):
    cookie, foreign = session(keyed), {"Origin": "https://other.example"}
    assert keyed.post("/optimize", json=BODY, headers=cookie).status_code == 202
    assert_problem(keyed.get("/jobs", headers=cookie | foreign), 403, "cross_site_request")
    assert keyed.post("/", data=BODY, headers=cookie | foreign).status_code == 403
    assert sign_in(keyed, headers=foreign).status_code == 403
    bearer = {"Authorization": f"Bearer {KEY}", "Host": "any.example"}
    assert keyed.get("/jobs", headers=bearer | foreign).status_code == 200


def test_another_process_honours_a_session_unless_its_key_is_gone(keyed, tmp_path):
    with serving(tmp_path, "--workers=0", ONNXKILN_API_KEYS=f"third-key,{KEY}") as other:
        assert other.http.get("/jobs", headers=session(keyed)).status_code == 200
        removed = other.http.get("/jobs", headers=session(keyed, "second-key"))
        assert_problem(removed, 401, "unauthorized")


def test_a_session_expires_and_cannot_be_extended():
    now, keys = time.time(), [SecretStr(KEY)]
    cookie = auth.new_session(KEY, now)
    assert auth.is_session(cookie, keys, now + auth.SESSION_SECONDS - 2)
    assert not auth.is_session(cookie, keys, now + auth.SESSION_SECONDS)
    for changed in (f"9{cookie}", cookie[:-1], "", "é"):
        assert not auth.is_session(changed, keys, now)
