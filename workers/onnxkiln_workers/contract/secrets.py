"""Find the secrets in an environment, and hide them in text."""

import json
import re
from collections.abc import Iterator, Mapping

from onnxkiln_workers.contract.urls import HIDDEN, credentials_in

SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL)S?(_|$)")
# These say where a secret is kept, or whether one is used.
_NO_SECRET = re.compile(r"_(PATH|FILE|DIR|URI)$|DISABLE")
# Hiding a shorter "secret" would garble ordinary words.
_MIN_SECRET_LENGTH = 8
# A shorter id of a key is a name that someone chose, such as "onnxkiln"; Amazon's have 20.
_MIN_ID_LENGTH = 16


def hide_values(text: str, environment: Mapping[str, str]) -> str:
    secrets = {one for one in _secrets(environment) if len(one) >= _MIN_SECRET_LENGTH}
    escaped = {json.dumps(one, ensure_ascii=False)[1:-1] for one in secrets}
    # The longest first: one may hold another.
    for secret in sorted(secrets | escaped, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _secrets(environment: Mapping[str, str]) -> Iterator[str]:
    for name, value in environment.items():
        if name.endswith("_ID") and len(value) < _MIN_ID_LENGTH:
            continue
        if SECRET_NAME.search(name) and not _NO_SECRET.search(name):
            yield value.strip()
            yield from (part.strip() for part in value.split(","))
        elif "://" in value:
            yield from credentials_in(value)
