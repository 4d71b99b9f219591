"""Trade an API key for a session cookie, and drop that cookie."""

import time

from fastapi import Request, Response

from onnxkiln.api.auth import COOKIE, SESSION_SECONDS, is_key, new_session
from onnxkiln.api.origins import own_names, require_same_origin
from onnxkiln.api.state import Deployed
from onnxkiln.dashboard import form
from onnxkiln.dashboard.rendering import go_to, local_path, page_router, render

router = page_router()


@router.get("/ui/sign-in")
def show_sign_in(request: Request, deployment: Deployed, next: str = "") -> Response:
    if not deployment.settings.api_keys:
        return go_to(local_path(next))
    return render(request, "sign_in.html", next=local_path(next), refused=False)


@router.post("/ui/sign-in")
def sign_in(request: Request, deployment: Deployed, values: form.Posted) -> Response:
    require_same_origin(request.method, request.headers, own_names(deployment.settings))
    key, target = values.get("key", ""), local_path(values.get("next", ""))
    if not is_key(key, deployment.settings.api_keys):
        return render(request, "sign_in.html", 401, next=target, refused=True)
    response = go_to(target)
    response.set_cookie(
        COOKIE,
        new_session(key, time.time()),
        max_age=SESSION_SECONDS,
        httponly=True,
        # `Strict` would ask for the key again after each link from a pull request.
        samesite="lax",
        # Behind a proxy that ends TLS, only the browser knows its scheme.
        secure=request.headers.get("origin", str(request.url)).startswith("https:"),
    )
    return response


@router.post("/ui/sign-out")
def sign_out(request: Request, deployment: Deployed) -> Response:
    require_same_origin(request.method, request.headers, own_names(deployment.settings))
    response = go_to("/ui/sign-in")
    response.delete_cookie(COOKIE, httponly=True)
    return response
