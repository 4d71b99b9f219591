import onnxruntime as ort
import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.pytorch.model import require_gpu
from onnxkiln_workers.pipeline.runtime import sessions

without_cuda = pytest.mark.skipif(
    sessions.CUDA in ort.get_available_providers(), reason="this onnxruntime has CUDA"
)


@without_cuda
def test_cuda_without_its_provider_is_an_error():
    with pytest.raises(KilnError, match="onnxruntime-gpu") as caught:
        sessions.require_provider("cuda")
    assert caught.value.code == ErrorCode.PROVIDER_UNAVAILABLE


@without_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fall_back_to_the_cpu_is_an_error(monkeypatch):
    # As with onnxruntime-gpu and no CUDA libraries: the provider is listed, and does not load.
    monkeypatch.setattr(ort, "get_available_providers", lambda: [sessions.CUDA, sessions.CPU])
    with pytest.raises(KilnError, match="fell back to the CPU") as caught:
        sessions.require_provider("cuda")
    assert caught.value.code == ErrorCode.PROVIDER_UNAVAILABLE


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (
            "Call(int) [THRW = true] CUDA failure 100: no device ; GPU=-1",
            r"\(CUDA failure 100: no device\)",
        ),
        (None, "PyTorch .* cannot use the GPU"),
    ],
)
def test_a_provider_that_loads_and_cannot_work_is_an_error(monkeypatch, failure, words):
    on_the_cpu = sessions.open_session

    def open_session(model, provider):
        if failure:
            raise RuntimeError(failure)
        return on_the_cpu(model)

    monkeypatch.setattr(ort, "get_available_providers", lambda: [sessions.CUDA, sessions.CPU])
    monkeypatch.setattr(sessions, "open_session", open_session)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(KilnError, match=words):
        sessions.require_provider("cuda")
        require_gpu()
    if failure is None:  # A source that is ONNX already needs no more.
        sessions.require_provider("cuda")


@pytest.mark.parametrize(("timed", "options"), [(False, {"use_tf32": "0"}), (True, {})])
def test_tf32_is_off_for_parity_and_left_alone_for_timing(monkeypatch, timed, options):
    class Recorder:
        def __init__(self, *_, providers, **__):
            self.providers = providers

        def get_providers(self):
            return [sessions.CUDA]

    monkeypatch.setattr(ort, "InferenceSession", Recorder)
    assert sessions.open_session(b"", "cuda", timed=timed).providers[0] == (sessions.CUDA, options)
