"""What the accuracy check reads and counts, on plain exports."""

import numpy as np
import pytest
import transformers

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.inputs.examples import split_samples
from onnxkiln_workers.exporters.inputs.trials import plan_accuracy
from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.samples import Samples, built_in, from_request
from tests.quantizers import quantizer_of
from tests.zoo import build_model, build_preprocessor
from tests.zoo.table import TEXT, TOKENS, VIT

TEXTS = [f"Bowl {number} is {'very ' * number}blue." for number in range(6)]


def test_calibration_sees_none_of_an_encoders_padding(plain_export, tmp_path):
    cases = quantizer_of(
        *plain_export("bart"), from_request(TEXTS), tmp_path
    ).check.samples.calibration

    assert len({case.inputs["input_ids"].shape for case in cases}) > 1
    assert all(case.inputs["attention_mask"].all() for case in cases)


def test_the_frames_that_pad_a_clip_are_not_counted(plain_export, tmp_path):
    source, plain = plain_export("wav2vec2")
    clips = sorted(built_in("audio").files, key=lambda file: len(file[1]))

    def frames(*files):
        check = quantizer_of(source, plain, Samples("audio", files=files), tmp_path)
        return check.judge(plain).metrics[0].count

    short, long = frames(clips[0]), frames(clips[-1])
    assert short < long - 10
    assert frames(clips[0], clips[-1]) == pytest.approx(short + long, abs=2)


def test_a_scores_shift_is_a_share_of_the_range_over_all_samples(tmp_path):
    task, folders = "text-classification", [tmp_path / "exact", tmp_path / "shifted"]
    model, tokenizer = build_model("bert", task=task, num_labels=1), build_preprocessor("bert")
    model.classifier.weight.data *= 100
    model.classifier.bias.data += 1000  # where the sigmoid is flat
    scores = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach().numpy()
    for folder in folders:
        export_model(model, task, folder)
        model.classifier.bias.data += 0.5

    check = quantizer_of(
        TorchModel(model, task, tokenizer), folders[0], from_request(TEXTS), tmp_path / "scratch"
    )

    assert np.ptp(scores) > 10
    assert check.judge(folders[1]).metrics[1].value == pytest.approx(0.5 / np.ptp(scores), rel=0.01)


def layoutlm():
    return transformers.LayoutLMModel(transformers.LayoutLMConfig(**TOKENS, **TEXT))


@pytest.mark.parametrize(
    ("model", "task", "cause"),
    [
        (layoutlm, "feature-extraction", "input bbox"),
        (lambda: build_model("bert", task="multiple-choice"), "multiple-choice", "several texts"),
        (lambda: build_model("vit", num_channels=5), "image-classification", "5 channels"),
    ],
    ids=["boxes", "choices", "channels"],
)
def test_a_model_that_no_sample_fits_is_refused_before_the_export(model, task, cause):
    request = OptimizeRequest(model_id="some/model", precision="int8")
    with pytest.raises(KilnError, match=cause) as caught:
        plan_accuracy(request, TorchModel(model(), task), None)
    assert caught.value.code in (ErrorCode.UNSUPPORTED_TASK, ErrorCode.INVALID_SAMPLES)


def clip():
    config = transformers.CLIPConfig(TOKENS | TEXT, VIT, projection_dim=32)
    return TorchModel(
        transformers.CLIPModel(config), "feature-extraction", build_preprocessor("bert")
    )


@pytest.mark.parametrize("own", [None, "texts", "images"])
def test_neither_half_of_a_judged_text_and_image_calibrates(own):
    given = {
        "texts": from_request(TEXTS),
        "images": Samples("images", files=built_in("images").files[:3]),
    }
    examples = split_samples(clip(), given.get(own))

    for half in ("ids", "data"):
        seen, judged = (
            {getattr(e, half) for e in part} for part in (examples.calibration, examples.judged)
        )
        assert all(seen | judged)
        assert min(len(seen), len(judged)) > 1
        assert not seen & judged
