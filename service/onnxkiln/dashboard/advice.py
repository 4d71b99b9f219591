"""What to try after a failure. The error's message has the cause; this is the next step here."""

from onnxkiln_workers.contract.errors import ErrorCode as Code

_ADVICE = {
    (Code.MODEL_NOT_FOUND, Code.REVISION_NOT_FOUND): (
        "Edit the request and check the spelling, or paste the address of the model's page on the "
        "Hub. If it was an upload, upload it again."
    ),
    (Code.MODEL_PRIVATE,): (
        "Check the spelling first, since the Hub answers a mistyped id as it does a private model: "
        "edit the request and paste the address of the model's page. If the id is right, restart "
        "the service with an HF_TOKEN that can read the model. Your browser's login does not count."
    ),
    (Code.MODEL_GATED,): (
        "The token is the service's, not the browser's: restart the service with an HF_TOKEN "
        "that can read this model, then run the job again."
    ),
    (Code.HUB_UNREACHABLE,): (
        "Run the job again in a few minutes. If it keeps failing, follow the message on the "
        "machine that runs the worker, and restart the worker after changing a setting."
    ),
    (Code.UNSUPPORTED_TASK, Code.MISSING_HEAD, Code.EXPORT_FAILED): (
        "Edit the request and choose the task that this checkpoint was trained for."
    ),
    (Code.NEEDS_TRANSFORMERS_5,): (
        "If transformers 5 could not be installed, have the operator run onnxkiln prepare. For a "
        "model that is newer still, upload an ONNX file of it."
    ),
    (Code.NEEDS_REMOTE_CODE,): (
        "If you trust that code, have the operator list its commit, then edit the request and "
        "trust it. Or export the model to ONNX yourself, and upload that file."
    ),
    (Code.UNTRANSLATABLE_SETTING,): (
        "Edit the request and choose the trace under transformers 5 as its exporter."
    ),
    (Code.UNSUPPORTED_ARCHITECTURE,): (
        "Running it again will not help. If you can export the model to ONNX yourself, "
        "upload that file in a new request."
    ),
    (Code.NO_WEIGHTS, Code.CORRUPT_WEIGHTS, Code.INVALID_MODEL_FILE): (
        "Check the model's files, or edit the request and name a revision in which they are whole."
    ),
    (Code.NOT_ONNX, Code.BAD_EXTERNAL_DATA, Code.UNRUNNABLE_MODEL): (
        "Check that onnxruntime runs the graph, and send it with every file of its external data."
    ),
    (Code.PARITY_FAILED,): (
        "The parity table below shows which cases differ. No artifact is kept from such a run; "
        "another task or revision of the model may pass."
    ),
    (Code.ACCURACY_FAILED,): (
        "The accuracy check below has the figures. No artifact is kept from such a run. Edit the "
        "request: choose a higher precision or auto, give samples of your own data, or loosen a "
        "bound if your use allows it."
    ),
    (Code.INVALID_SAMPLES,): "Edit the request and give samples of the kind that this model reads.",
    (Code.SAMPLES_NOT_FOUND,): "Edit the request and upload the samples again.",
    (Code.MODEL_TOO_LARGE,): (
        "Choose a smaller model. If the workers have the memory and the disk for this one, raise "
        "their ONNXKILN_MAX_MODEL_BYTES."
    ),
    (Code.LIMIT_EXCEEDED,): "Edit the request to stay within that limit, or have it raised.",
    (Code.STORAGE_UNUSABLE, Code.UNAVAILABLE): (
        "Check that the workers reach the database and the storage, and may write to their own "
        "folders, then run the job again."
    ),
    (Code.PROVIDER_UNAVAILABLE,): "Edit the request and choose the CPU, or run a worker on a GPU.",
    (Code.INVALID_WORKLOAD,): "Edit the request: change the workloads, or clear them.",
    (Code.INVALID_VALUE,): "Edit the request: one of its options does not suit this model.",
    (Code.PATH_NOT_ALLOWED,): (
        "Start the worker with an ONNXKILN_MODEL_ROOTS that holds the folder and all that it "
        "links to, then run the job again."
    ),
    (Code.TIMED_OUT,): "Use fewer or smaller workloads, or raise ONNXKILN_JOB_TIMEOUT_SECONDS.",
    (Code.CRASHED, Code.OUT_OF_MEMORY): (
        "Give the worker more memory (and raise ONNXKILN_JOB_MEMORY_BYTES, if it is set), run "
        "fewer workers on its machine, or use smaller workloads."
    ),
    (Code.DISK_FULL,): (
        "Free some space, for example by deleting jobs whose artifacts you no longer need, then "
        "run this one again."
    ),
}
_OTHERWISE = "Run the job again. If it fails the same way, report it with the service's log."


def advice_for(code: Code) -> str:
    return next((text for codes, text in _ADVICE.items() if code in codes), _OTHERWISE)
