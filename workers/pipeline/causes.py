"""Quote a library's exception inside a message for a user."""

# Long enough for one sentence; some libraries list hundreds of names in theirs.
_MAX_LENGTH = 240


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= _MAX_LENGTH else text[:_MAX_LENGTH] + "..."
