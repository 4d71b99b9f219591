"""The secrets in the environment: withheld from the pipeline's process, and hidden in text."""

import os
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import constants

from onnxkiln_workers.contract.secrets import SECRET_NAME, hide_values
from onnxkiln_workers.contract.settings import PIPELINE_VARIABLES
from onnxkiln_workers.contract.urls import hide_credentials

HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")

_NAMES = {
    *HUB_TOKENS,
    *PIPELINE_VARIABLES,
    *("HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"),
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    # For installing transformers 5 and other runtimes on first use.
    *("NPM_CONFIG_REGISTRY", "npm_config_registry", "NODE_EXTRA_CA_CERTS"),
    *("PIP_CONFIG_FILE", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"),
    *("PIP_NO_INDEX", "PIP_TRUSTED_HOST", "PIP_CERT"),
}
_PREFIXES = (
    *("LC_", "XDG_", "LD_", "DYLD_", "MALLOC_", "PYTHON"),
    *("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TOKENIZERS_", "TORCH", "PYTORCH_", "ORT_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "CUDA_", "CUDNN_", "CUBLAS_", "NVIDIA_"),
)


def child_environment(parent: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in parent.items()
        if name in _NAMES or (name.startswith(_PREFIXES) and not SECRET_NAME.search(name))
    }


def hide_tokens(text: str) -> str:
    """For what the pipeline's process says, which can hold only the secrets that it was given."""
    return hide_values(text, child_environment(os.environ) | _saved_token())


def hide_secrets(text: str) -> str:
    """For what any other process says: also the credentials in every URL."""
    return hide_values(hide_credentials(text), os.environ | _saved_token())


def _saved_token() -> dict[str, str]:
    """What `hf auth login` wrote. Read each time, as the Hub's client does."""
    try:
        return {"SAVED_HF_TOKEN": Path(constants.HF_TOKEN_PATH).read_text()}
    except (OSError, ValueError):
        return {}
