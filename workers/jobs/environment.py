"""What the pipeline's process may see of its parent's environment: no secret but the Hub token."""

import os
import re
from collections.abc import Mapping

from workers.contract.settings import PIPELINE_VARIABLES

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
# Hiding a shorter "token" would garble ordinary words.
_MIN_TOKEN_LENGTH = 8


def child_environment(parent: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in parent.items()
        if name in _NAMES or (name.startswith(_PREFIXES) and not _SECRET.search(name))
    }


def hide_tokens(text: str) -> str:
    for name in HUB_TOKENS:
        token = os.environ.get(name, "").strip()
        if len(token) >= _MIN_TOKEN_LENGTH:
            text = text.replace(token, "[token]")
    return text
