import numpy as np

from onnxkiln_workers.exporters.bundle import stored
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding


def test_a_case_comes_back_with_every_kind_of_input(tmp_path):
    inputs = {
        "strided": np.arange(12, dtype=np.float16).reshape(3, 4).T,
        "scalar": np.array(True),
        "words": np.array(["kiln", "glaçure"], object),
        "sequence": [np.ones(1, np.int32), np.zeros((0, 2))],
        "optional": None,
    }
    decoding = Decoding(np.array([[4, 5]]), np.array([[0, 1]]), (1, 2))
    stored.write(tmp_path / "case", Case("a case", inputs, decoding), Case)
    case = stored.read(tmp_path / "case", Case)

    np.testing.assert_equal(case.inputs, inputs)
    assert case.inputs["strided"].dtype == np.float16 and case.inputs["scalar"].shape == ()
    assert (case.decoding.ids.tolist(), case.decoding.ends) == ([[4, 5]], (1, 2))
