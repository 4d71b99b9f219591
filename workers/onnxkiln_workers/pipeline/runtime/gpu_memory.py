"""Tell a full GPU from a wrong graph. Both arrive as a library's general exception."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from onnxkiln_workers.contract.errors import ErrorCode, KilnError

# In the words of onnxruntime's arena; of CUDA and PyTorch; and of cuBLAS and cuDNN.
_NO_MEMORY = re.compile(r"Failed to allocate memory|out of memory|_ALLOC(ATION)?_FAILED")


class OutOfGpuMemory(KilnError, MemoryError):
    """A MemoryError, which no check takes for a finding."""

    def __init__(self) -> None:
        super().__init__(
            ErrorCode.OUT_OF_MEMORY,
            "The GPU is out of memory. The job needs room for the model in fp32, and for two "
            "copies in the benchmark. End other programs on the GPU, use one with more memory, "
            "or ask for smaller workloads or for no benchmark.",
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def means_no_memory(message: str) -> bool:
    return _NO_MEMORY.search(message) is not None


@contextmanager
def noticing_a_full_gpu(on_gpu: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no other base.
        if on_gpu and means_no_memory(str(error)):
            raise OutOfGpuMemory from error
        raise
