"""The secrets in the environment: withheld from the pipeline's process, and hidden in text."""

import json
import os
import re
from collections.abc import Iterator, Mapping

from workers.contract.settings import PIPELINE_VARIABLES
from workers.contract.urls import HIDDEN, credentials_in, hide_credentials

HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")

_NAMES = {
    *HUB_TOKENS,
    *PIPELINE_VARIABLES,
    *("HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"),
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
}
_PREFIXES = (
    *("LC_", "XDG_", "LD_", "DYLD_", "MALLOC_", "PYTHON"),
    *("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TOKENIZERS_", "TORCH", "PYTORCH_", "ORT_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "CUDA_", "CUDNN_", "CUBLAS_", "NVIDIA_"),
)
_SECRET = re.compile(r"(TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL)S?(_|$)")
# These say where a secret is kept, or whether one is used.
_NO_SECRET = re.compile(r"_(PATH|FILE|DIR|URI)$|DISABLE")
# Hiding a shorter "secret" would garble ordinary words.
_MIN_SECRET_LENGTH = 8


def child_environment(parent: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in parent.items()
        if name in _NAMES or (name.startswith(_PREFIXES) and not _SECRET.search(name))
    }


def hide_tokens(text: str) -> str:
    """For what the pipeline's process says, which can hold only the secrets that it was given."""
    return _hide(text, child_environment(os.environ))


def hide_secrets(text: str) -> str:
    """For what any other process says: also the credentials in every URL."""
    return _hide(hide_credentials(text), os.environ)


def _hide(text: str, environment: Mapping[str, str]) -> str:
    secrets = {one for one in _secrets(environment) if len(one) >= _MIN_SECRET_LENGTH}
    escaped = {json.dumps(one, ensure_ascii=False)[1:-1] for one in secrets}
    # The longest first: one may hold another.
    for secret in sorted(secrets | escaped, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _secrets(environment: Mapping[str, str]) -> Iterator[str]:
    for name, value in environment.items():
        if _SECRET.search(name) and not _NO_SECRET.search(name):
            yield value.strip()
            yield from (part.strip() for part in value.split(","))
        elif "://" in value:
            yield from credentials_in(value)
