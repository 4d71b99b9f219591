"""The stable error codes, and the one exception that carries them to the edge."""

import errno
from enum import StrEnum

from pydantic import BaseModel, Field


class ErrorCode(StrEnum):
    # The request alone shows these.
    INVALID_MODEL_ID = "invalid_model_id"
    UNKNOWN_FIELD = "unknown_field"
    INVALID_VALUE = "invalid_value"
    UNSUPPORTED_TASK = "unsupported_task"
    PATH_NOT_ALLOWED = "path_not_allowed"
    CALLBACK_NOT_ALLOWED = "callback_not_allowed"
    PUBLISH_NOT_ALLOWED = "publish_not_allowed"
    INVALID_SAMPLES = "invalid_samples"
    SAMPLES_NOT_FOUND = "samples_not_found"
    INVALID_UPLOAD = "invalid_upload"
    LIMIT_EXCEEDED = "limit_exceeded"

    # The model.
    MODEL_NOT_FOUND = "model_not_found"
    MODEL_PRIVATE = "model_private"
    MODEL_GATED = "model_gated"
    MODEL_TOO_LARGE = "model_too_large"
    REVISION_NOT_FOUND = "revision_not_found"
    HUB_UNREACHABLE = "hub_unreachable"
    UNSUPPORTED_ARCHITECTURE = "unsupported_architecture"
    NEEDS_TRANSFORMERS_5 = "needs_transformers_5"
    UNTRANSLATABLE_SETTING = "untranslatable_setting"
    NEEDS_REMOTE_CODE = "needs_remote_code"
    NO_WEIGHTS = "no_weights"
    CORRUPT_WEIGHTS = "corrupt_weights"
    MISSING_HEAD = "missing_head"
    INVALID_MODEL_FILE = "invalid_model_file"

    # The run.
    EXPORT_FAILED = "export_failed"
    PARITY_FAILED = "parity_failed"
    ACCURACY_FAILED = "accuracy_failed"
    PROVIDER_UNAVAILABLE = "provider_unavailable"
    INVALID_WORKLOAD = "invalid_workload"
    TIMED_OUT = "timed_out"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"
    STORAGE_UNUSABLE = "storage_unusable"
    INTERNAL = "internal_error"

    # Files named on the command line.
    OUTPUT_NOT_EMPTY = "output_not_empty"
    NOT_ONNX = "not_onnx"
    BAD_EXTERNAL_DATA = "bad_external_data"
    UNRUNNABLE_MODEL = "unrunnable_model"
    NOT_WRITABLE = "not_writable"

    # HTTP.
    MALFORMED_REQUEST = "malformed_request"
    UNSUPPORTED_MEDIA_TYPE = "unsupported_media_type"
    REQUEST_TOO_LARGE = "request_too_large"
    UNAUTHORIZED = "unauthorized"
    CROSS_SITE_REQUEST = "cross_site_request"
    HOST_NOT_ALLOWED = "host_not_allowed"
    ROUTE_NOT_FOUND = "route_not_found"
    WEBHOOK_OFF = "webhook_off"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    JOB_NOT_FOUND = "job_not_found"
    JOB_NOT_FINISHED = "job_not_finished"
    JOB_FINISHED = "job_finished"
    NO_REPORT = "no_report"
    NO_ARTIFACT = "no_artifact"
    ARTIFACT_EXPIRED = "artifact_expired"
    QUEUE_FULL = "queue_full"
    UNAVAILABLE = "unavailable"

    # How `optimize` and `submit` may end.
    GATE_FAILED = "gate_failed"
    JOB_CANCELLED = "job_cancelled"
    SERVICE_UNREACHABLE = "service_unreachable"
    CORRUPT_ARTIFACT = "corrupt_artifact"
    PUBLISH_FAILED = "publish_failed"
    UNSUPPORTED_PLATFORM = "unsupported_platform"

    # Starting the service.
    INVALID_TRIGGERS = "invalid_triggers"
    INVALID_SETTING = "invalid_setting"
    CANNOT_LISTEN = "cannot_listen"
    DATABASE_UNUSABLE = "database_unusable"


class ErrorInfo(BaseModel):
    code: ErrorCode
    message: str = Field(description="The cause and what to do about it.")


class KilnError(Exception):
    """A failure whose message is fit for a user: it names the cause and the way out."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message

    @property
    def info(self) -> ErrorInfo:
        return ErrorInfo(code=self.code, message=self.message)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def disk_full(whose: str) -> KilnError:
    message = f"{whose} disk is full. Free some space, and try again."
    return KilnError(ErrorCode.DISK_FULL, message)


# Long enough for one sentence; some libraries list hundreds of names in theirs.
_MAX_CAUSE = 240


def first_line(error: BaseException) -> str:
    """A library's exception, to be quoted in a message for a user."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= _MAX_CAUSE else text[:_MAX_CAUSE] + "..."


def one_line(error: BaseException) -> str:
    """All of the message: onnxruntime puts the cause at the end of a long one."""
    text = " ".join(str(error).split()) or type(error).__name__
    text = text.removeprefix("[ONNXRuntimeError] : ")
    return (text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}").rstrip(".")
