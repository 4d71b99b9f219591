"""On a process's path, it gives that process CPU sessions that pass for CUDA's and fail as those.

A negative size is an illegal access, which spoils the process. The arena then reports a failed
allocation for any run, and a new session reports the access.
"""

import onnxruntime as ort

ILLEGAL = "CUDA failure 700: an illegal memory access was encountered"


class Session(ort.InferenceSession):
    is_spoiled = False

    def __init__(self, model, options, providers, **settings):
        if Session.is_spoiled:
            raise RuntimeError(ILLEGAL)
        super().__init__(model, options, providers[-1:], **settings)

    def get_providers(self):
        return ["CUDAExecutionProvider"]

    def run(self, names, feed):
        Session.is_spoiled |= any((value < 0).any() for value in feed.values())
        if Session.is_spoiled:
            raise RuntimeError("Failed to allocate memory for requested buffer of size 256")
        return super().run(names, feed)


if __name__ == "sitecustomize":
    ort.InferenceSession = Session
