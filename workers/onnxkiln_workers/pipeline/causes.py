"""Quote a library's exception inside a message for a user."""

# Long enough for one sentence; some libraries list hundreds of names in theirs.
_MAX_LENGTH = 240


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= _MAX_LENGTH else text[:_MAX_LENGTH] + "..."


def one_line(error: BaseException) -> str:
    """All of the message: onnxruntime puts the cause at the end of a long one."""
    text = " ".join(str(error).split()) or type(error).__name__
    text = text.removeprefix("[ONNXRuntimeError] : ")
    return (text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}").rstrip(".")
