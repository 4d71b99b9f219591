"""The service's settings, read from `ONNXKILN_*` variables."""

import base64
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ByteSize, Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import real_path
from onnxkiln_workers.contract.request import (
    MAX_BATCH_SIZE,
    MAX_LENGTH,
    MAX_WORKLOAD_TOKENS,
    MAX_WORKLOADS,
)
from onnxkiln_workers.contract.samples import SampleLimits
from onnxkiln_workers.contract.urls import parse_base_url, plain_host

PREFIX = "ONNXKILN_"
# The pipeline reads these itself, so they are handed to its process.
PIPELINE_VARIABLES = (
    "ONNXKILN_BENCHMARK_LOCK",
    "ONNXKILN_LIBRARIES",
    "ONNXKILN_MAX_MODEL_BYTES",
    "ONNXKILN_JOB_MEMORY_BYTES",
)
# Pydantic's parser goes no deeper.
_DEEPEST_JSON = 200
_LONGEST_DAYS = 36_500  # Far more would overflow a date.

LogFormat = Literal["auto", "json", "text"]
Size = Annotated[ByteSize, Field(gt=0)]  # Bytes, or with a unit: 20GB, 512MiB.
Days = Annotated[float, Field(gt=0, le=_LONGEST_DAYS)]


def _default_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "onnxkiln"


class PipelineSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    max_model_bytes: Size = Field(
        ByteSize(100 * 10**9),
        description="The files that a job would load, judged before the weights are downloaded. "
        "It also holds for `onnxkiln optimize`.",
    )
    job_memory_bytes: Size | None = Field(
        None,
        description="What a job's processes hold together, without mapped files and GPU memory.",
    )
    libraries: Path | None = Field(
        None,
        description="Where transformers 5 and the targets' runtimes go; by default, the Python "
        "environment.",
    )


class Settings(PipelineSettings):
    home: Path = Field(
        default_factory=_default_home,
        description="On a local disk, one for each machine. Under `scratch`, a job needs room for "
        "its plain export and its artifact, and an upload for twice its size. By "
        "default it is in XDG_DATA_HOME.",
    )
    database_url: SecretStr | None = Field(
        None,
        description="The user must own the database. The password is percent-encoded, or in "
        "PGPASSWORD; libpq's options, such as ?sslmode=require, apply. Jobs do not "
        "move over from SQLite.",
    )
    storage_url: str | None = Field(
        None,
        description="For artifacts and uploads, also beside SQLite. Without AWS_* keys, the "
        "machine's role is used; ~/.aws is not read. To move here, copy the files of "
        "`artifacts/` under the prefix.",
    )
    log_format: LogFormat = "auto"
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    model_roots: Annotated[tuple[Path, ...], NoDecode] = Field(
        (),
        description="With commas or colons, and the same on every machine. Checked on submission "
        "and when the job starts. For a snapshot in the Hub's cache, the root must "
        "include the model's `blobs` folder.",
    )
    trusted_code: Annotated[tuple[str, ...], NoDecode] = Field(
        (), description="Whole commit hashes. The workers read it."
    )
    job_timeout_seconds: float = Field(
        2 * 3600,
        gt=0,
        allow_inf_nan=False,
        description="For one attempt, with its downloads and its wait for another's benchmark.",
    )
    triggers_file: Path | None = None
    webhook_secret_huggingface: SecretStr | None = None
    webhook_secret_github: SecretStr | None = None
    webhook_secret_gitlab: SecretStr | None = None
    webhook_secret_ci: SecretStr | None = None
    callback_secret: SecretStr | None = None  # After the inbound secrets: it is checked on them.
    callback_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    github_token: SecretStr | None = None
    github_api_url: str = Field(
        "https://api.github.com", description="For GitHub Enterprise Server: https://HOST/api/v3."
    )
    public_url: str | None = None
    publish_token: SecretStr | None = None
    publish_repositories: Annotated[tuple[str, ...], NoDecode] = ()

    read_timeout_seconds: float = Field(
        60,
        gt=0,
        allow_inf_nan=False,
        description="For a request's headers in all, and for each pause in its body.",
    )
    max_request_bytes: Size = Field(ByteSize(8 << 20), description="Also at /webhooks/ci.")
    max_webhook_bytes: Size = ByteSize(25 << 20)  # GitHub sends no more.
    max_json_depth: int = Field(_DEEPEST_JSON, ge=4, le=_DEEPEST_JSON)  # A request has 4 levels.
    max_samples: int = Field(SampleLimits.count, ge=1)
    max_sample_characters: int = Field(SampleLimits.characters, ge=1)
    max_samples_bytes: Size = Field(
        ByteSize(SampleLimits.bytes), description="An upload of samples, as sent and unpacked."
    )
    max_upload_bytes: Size = Field(
        ByteSize(10 * 10**9), description="An uploaded model, as sent and unpacked."
    )
    # Each is an open file while it arrives, and a process often gets 1,024.
    max_upload_files: int = Field(512, ge=1)
    max_sample_pixels: int = Field(SampleLimits.pixels, ge=1)
    max_sample_seconds: float = Field(SampleLimits.seconds, gt=0, allow_inf_nan=False)
    # The request's own bounds cannot be raised; stored requests are read under those alone.
    max_workloads: int = Field(MAX_WORKLOADS, ge=1, le=MAX_WORKLOADS)
    max_batch_size: int = Field(MAX_BATCH_SIZE, ge=1, le=MAX_BATCH_SIZE)
    max_length: int = Field(
        MAX_LENGTH, ge=1, le=MAX_LENGTH, description="The tokens in a row, and in its cache."
    )
    max_workload_tokens: int = Field(
        MAX_WORKLOAD_TOKENS, ge=1, le=MAX_WORKLOAD_TOKENS, description="With padding and cache."
    )
    max_queued_jobs: int = Field(
        1000,
        ge=1,
        description="Jobs that share another's run count too. A reused result is never refused.",
    )

    artifact_retention_days: Days | None = Field(
        None, description="Since it was last built or reused. One that waits to be published stays."
    )
    artifact_retention_bytes: Size | None = Field(
        None,
        description="Uploads count too, and unused ones go after their first hour. The latest "
        "artifact stays, and so does one that waits to be published.",
    )
    upload_retention_days: Days = Field(
        30, description="It stays while a job that is unfinished or has an artifact names it."
    )
    model_cache_retention_days: Days | None = Field(
        None,
        description="Only the files that onnxkiln downloaded go, and none that a job is using. "
        "They are listed in each model's `.onnxkiln` folder; delete that to keep "
        "them.",
    )
    model_cache_retention_bytes: Size | None = Field(
        None,
        description="The least recently used commits go first. Only onnxkiln's downloads count.",
    )

    @property
    def scratch(self) -> Path:
        return self.home / "scratch"

    @property
    def sample_limits(self) -> SampleLimits:
        return SampleLimits(
            count=self.max_samples,
            characters=self.max_sample_characters,
            bytes=self.max_samples_bytes,
            pixels=self.max_sample_pixels,
            seconds=self.max_sample_seconds,
        )

    @field_validator("database_url")
    @classmethod
    def _postgresql(cls, url: SecretStr | None) -> SecretStr | None:
        if url is None:
            return None
        text = url.get_secret_value().strip()
        if not re.fullmatch(r"postgres(ql)?(\+psycopg)?://\S*", text):
            raise ValueError(
                "it should be postgresql://USER:PASSWORD@HOST/DATABASE; unset it to use SQLite"
            )
        return SecretStr(text)

    @field_validator("storage_url")
    @classmethod
    def _bucket(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if not re.fullmatch(r"s3://[A-Za-z0-9._-]+(/[^\s?#]*)?", url.strip()):
            raise ValueError(
                "it should be s3://BUCKET or s3://BUCKET/PREFIX; the keys and the server's address "
                "go in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
            )
        return url.strip().rstrip("/")

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return real_path(home)

    @field_validator("api_keys", mode="before")
    @classmethod
    def _split_keys(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        keys = _split(value, ",")
        if not keys:
            raise ValueError("it is set but holds no key; list keys with commas, or unset it")
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            raise ValueError("a key is ASCII without spaces; separate keys with commas")
        return keys

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_allowed_hosts(cls, value: Any) -> Any:
        try:
            return list(map(_host_pattern, _split(value, ",") if isinstance(value, str) else value))
        except ValueError:
            raise ValueError(
                "list host names, *.example.com or * with commas, without a scheme or port"
            ) from None

    @field_validator("trusted_code", mode="before")
    @classmethod
    def _split_commits(cls, value: Any) -> Any:
        commits = _split(value.lower(), ",") if isinstance(value, str) else value
        if not all(re.fullmatch("[0-9a-f]{40}", commit) for commit in commits):
            raise ValueError("list whole commit hashes, of 40 digits, with commas")
        return commits

    @field_validator("publish_repositories", mode="before")
    @classmethod
    def _split_repositories(cls, value: Any) -> Any:
        patterns = _split(value, ",") if isinstance(value, str) else value
        # With a wildcard for the owner, a token that may write anywhere would do so.
        if not all(re.fullmatch(r"\w[\w.-]*/[\w.*-]+", one, re.ASCII) for one in patterns):
            raise ValueError("list OWNER/NAME with commas; only NAME may hold *, as in acme/*-onnx")
        return [pattern.lower() for pattern in patterns]

    @field_validator("model_roots", mode="before")
    @classmethod
    def _split_roots(cls, value: Any) -> Any:
        return _split(value, "[,:]") if isinstance(value, str) else value

    @field_validator("model_roots")
    @classmethod
    def _existing_roots(cls, roots: tuple[Path, ...]) -> tuple[Path, ...]:
        roots = tuple(map(real_path, roots))
        for root in roots:
            if not os.path.isdir(root):  # noqa: PTH112  (Path.is_dir raises without permission)
                raise ValueError(f"{root} is not a folder; create it or take it off the list")
        return roots

    @field_validator(
        *("webhook_secret_huggingface", "webhook_secret_github", "webhook_secret_gitlab"),
        *("webhook_secret_ci", "callback_secret", "github_token", "publish_token"),
    )
    @classmethod
    def _clean_secret(cls, secret: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if secret is None:
            return None
        text = secret.get_secret_value().strip()  # One read from a file ends in a line break.
        if not text or not text.isprintable():
            raise ValueError("it should be visible characters on one line")
        if info.field_name in ("github_token", "publish_token") and not re.fullmatch(
            r"[!-~]+", text
        ):
            raise ValueError("a token is ASCII without spaces")
        if info.field_name in ("webhook_secret_ci", "callback_secret") and not _signing_key(text):
            raise ValueError(
                "it should be whsec_ and then base64; make one with "
                "`echo whsec_$(openssl rand -base64 32)`"
            )
        return SecretStr(text)

    @field_validator("callback_secret")
    @classmethod
    def _outbound_only(cls, secret: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        inbound = [value for name, value in info.data.items() if name.startswith("webhook_secret")]
        others = filter(None, [*inbound, *info.data.get("api_keys", ())])
        keys = {_signing_key(other.get_secret_value()) for other in others}
        if secret and _signing_key(secret.get_secret_value()) in keys:
            raise ValueError(
                "it is also a webhook secret or an API key, so whoever receives callbacks could "
                "start jobs; give it a value of its own"
            )
        return secret

    @field_validator("callback_hosts", mode="before")
    @classmethod
    def _split_callback_hosts(cls, value: Any) -> Any:
        try:
            return list(map(plain_host, _split(value, ",") if isinstance(value, str) else value))
        except ValueError:
            raise ValueError(
                "list host names or addresses with commas, without a scheme, port or wildcard"
            ) from None

    @field_validator("github_api_url", "public_url")
    @classmethod
    def _base_url(cls, text: str | None) -> str | None:
        try:
            return text and parse_base_url(text)
        except ValueError as error:
            advice = str(error).removesuffix(".")
            raise ValueError(advice[0].lower() + advice[1:]) from None


Loaded = TypeVar("Loaded", bound=PipelineSettings)


def load_settings() -> Settings:
    return _load(Settings)


def load_pipeline_settings() -> PipelineSettings:
    return _load(PipelineSettings)


def _load(kind: type[Loaded]) -> Loaded:
    try:
        return kind()
    except ValidationError as error:
        # Never the value: it may be a key.
        finding = error.errors()[0]
        name = variable(str(finding["loc"][0]))
        reason = finding["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise KilnError(ErrorCode.INVALID_SETTING, f"{name} is wrong: {reason}.") from None


def variable(setting: str) -> str:
    return PREFIX + setting.upper()


def unknown_variables() -> list[str]:
    """The variables that look like settings and are none."""
    known = {*map(variable, Settings.model_fields), *PIPELINE_VARIABLES}
    return sorted(name for name in os.environ if name.startswith(PREFIX) and name not in known)


def _split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in re.split(separator, text) if part.strip()]


def _host_pattern(text: str) -> str:
    if text.startswith("*."):
        return "*." + plain_host(text[2:])
    return text if text == "*" else plain_host(text)


def _signing_key(secret: str) -> bytes | None:
    """The key in a Standard Webhooks secret."""
    found = re.fullmatch(r"whsec_([A-Za-z0-9+/]+)={0,2}", secret)
    return base64.b64decode(found[1] + "==") if found and len(found[1]) % 4 != 1 else None
