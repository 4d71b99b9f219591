"""The service's settings, read from `ONNXKILN_*` variables."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from workers.contract.errors import ErrorCode, KilnError

PREFIX = "ONNXKILN_"
# The pipeline reads these itself, so they are handed to its process.
PIPELINE_VARIABLES = ("ONNXKILN_BENCHMARK_LOCK",)


def _default_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "onnxkiln"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=_default_home)
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    model_roots: Annotated[tuple[Path, ...], NoDecode] = ()
    job_timeout_seconds: float = Field(2 * 3600, gt=0, allow_inf_nan=False)

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return _resolve(home)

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

    @field_validator("model_roots", mode="before")
    @classmethod
    def _split_roots(cls, value: Any) -> Any:
        return _split(value, "[,:]") if isinstance(value, str) else value

    @field_validator("model_roots")
    @classmethod
    def _existing_roots(cls, roots: tuple[Path, ...]) -> tuple[Path, ...]:
        roots = tuple(map(_resolve, roots))
        for root in roots:
            if not os.path.isdir(root):  # noqa: PTH112  (Path.is_dir raises without permission)
                raise ValueError(f"{root} is not a folder; create it or take it off the list")
        return roots


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        # Never the value: it may be a key.
        finding = error.errors()[0]
        name = PREFIX + str(finding["loc"][0]).upper()
        reason = finding["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise KilnError(ErrorCode.INVALID_SETTING, f"{name} is wrong: {reason}.") from None


def unknown_variables() -> list[str]:
    """The variables that look like settings and are none."""
    known = {PREFIX + name.upper() for name in Settings.model_fields} | set(PIPELINE_VARIABLES)
    return sorted(name for name in os.environ if name.startswith(PREFIX) and name not in known)


def _split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in re.split(separator, text) if part.strip()]


def _resolve(path: Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  (never raises)
