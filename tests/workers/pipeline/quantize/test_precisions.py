import pytest
import torch
from optimum.onnxruntime import ORTModelForFeatureExtraction

from onnxkiln_workers.contract.accuracy import DISTANCES
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.report import CheckFailed, Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.inputs.bounds import bounds_for
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.reporting.captions import against_bound
from onnxkiln_workers.samples import from_request, save
from tests.checkpoints import optimized
from tests.zoo import ZOO, build_model, build_preprocessor, save_model

TEXTS = [f"Bowl {number} came out of the kiln {'very ' * number}blue." for number in range(12)]
# A wrong graph is far beyond these. Random weights are near ties everywhere, which agreement feels.
SOUND = {
    "fp16": {"mean_cosine": 0.9999, "probability_shift": 0.005, "kl_divergence": 0.001},
    "int8": {"mean_cosine": 0.99, "probability_shift": 0.06, "kl_divergence": 0.03},
    "int4": {"mean_cosine": 0.9, "probability_shift": 0.3, "kl_divergence": 0.6},
}
QUICK = [
    ("bert", "int8"),
    ("llama", "int4"),
    ("bart", "int8"),
    ("t5", "fp16"),
    ("vit", "int8"),
    ("whisper", "int8"),
]


def lowered(name, tmp_path, precision, task=None, folder=None, **request):
    task = task or ZOO[name].task
    metrics = bounds_for(TorchModel(build_model(name, task=task), task), precision, None)
    bounds = {metric: SOUND[precision].get(metric, 0) for metric in metrics}
    folder = folder or save_model(name, tmp_path / "model", task=task)
    request = {"task": task, "precision": precision, "accuracy": bounds} | request
    return optimized(folder, tmp_path, **request)


def assert_all_lowered(report, precision):
    assert (report.precision, report.accuracy.passed) == (precision, True)
    assert not any("sensitive" in (layer.reason or "") for layer in report.layers)
    assert all(layer.precision == precision or layer.reason for layer in report.layers)
    assert any(layer.precision == precision for layer in report.layers)
    smooth = next(m for m in report.accuracy.metrics if m.metric in SOUND[precision])
    assert smooth.value != (0 if smooth.metric in DISTANCES else 1)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *QUICK,
        *(
            pytest.param(name, precision, marks=pytest.mark.wide)
            for name, precision in [
                *(("gpt2", "int8"), ("qwen3", "fp16"), ("t5", "int4"), ("albert", "int8")),
                *(("wav2vec2", "int8"), ("roberta", "int4")),
            ]
        ),
    ],
)
def test_each_family_passes_in_a_lower_precision(name, precision, tmp_path):
    output, report = lowered(name, tmp_path, precision)

    assert_all_lowered(report, precision)
    assert report.accuracy.source == "built-in"
    assert min(report.accuracy.samples, report.accuracy.calibration_samples) > 0
    assert any("Your own data judges better" in note for note in report.notes)
    assert Report.model_validate_json((output / "report.json").read_text()) == report
    assert name != "llama" or report.requires.min_onnxruntime == "1.24"  # for its grouped keys


@pytest.mark.wide
@pytest.mark.parametrize(
    "task", ["fill-mask", "question-answering", "token-classification", "text-classification"]
)
def test_each_task_is_judged_in_its_own_terms(task, tmp_path):
    _, report = lowered("bert", tmp_path, "int8", task, samples=TEXTS)

    assert_all_lowered(report, "int8")
    main = "top_token_agreement" if task == "fill-mask" else "label_agreement"
    assert report.accuracy.metrics[0].metric == main
    assert (report.accuracy.samples, report.accuracy.source) == (len(TEXTS), "request")


def test_last_token_logits_without_a_tokenizer(tmp_path):
    folder = save_model("gpt2", tmp_path / "model", preprocessor=False, n_positions=40)
    _, report = lowered("gpt2", tmp_path, "int8", folder=folder, logits="last")

    assert_all_lowered(report, "int8")
    assert any("for want of a tokenizer" in note for note in report.notes)


def with_a_delicate_layer(folder):
    """Two huge rows of one matrix cancel out, and rounding them drowns the other rows."""
    model = build_model("bert", task="feature-extraction")
    layer = model.encoder.layer[0]
    with torch.no_grad():
        layer.intermediate.dense.weight[1] = layer.intermediate.dense.weight[0]
        layer.intermediate.dense.bias[1] = layer.intermediate.dense.bias[0]
        layer.output.dense.weight[:, 0], layer.output.dense.weight[:, 1] = 3000, -3000
    model.save_pretrained(folder)
    build_preprocessor("bert").save_pretrained(folder)
    return model


def test_the_sensitive_layer_alone_is_kept_higher(tmp_path):
    model = with_a_delicate_layer(tmp_path / "model")

    bounds = {"mean_cosine": 0.998}
    output, report = optimized(tmp_path / "model", tmp_path, precision="int8", accuracy=bounds)

    (raised,) = [layer for layer in report.layers if "sensitive" in (layer.reason or "")]
    assert (raised.precision, "layer.0/output/dense" in raised.name) == ("fp32", True)
    inputs = build_preprocessor("bert")(TEXTS[-1], return_tensors="pt")
    ours = ORTModelForFeatureExtraction.from_pretrained(output)(**inputs).last_hidden_state
    assert torch.cosine_similarity(ours, model(**inputs).last_hidden_state, -1).mean() > 0.997


@pytest.mark.parametrize("precision", ["int4", "fp16"])
def test_a_bound_that_cannot_be_met_fails_the_job_with_its_figures(precision, tmp_path):
    with pytest.raises(CheckFailed) as caught:
        lowered("bert", tmp_path, precision, samples=TEXTS, accuracy={"mean_cosine": 1})

    report = caught.value.report
    assert report.error.code == ErrorCode.ACCURACY_FAILED
    assert against_bound(report.accuracy.metrics[0]) in report.error.message
    assert not report.accuracy.passed
    assert "your own" not in report.error.message
    assert {layer.precision for layer in report.layers} >= {precision, "fp32"}
    assert not (tmp_path / "artifact").exists()
    assert not list((tmp_path / "scratch").iterdir())


def test_a_miss_on_the_built_in_samples_asks_for_the_users_own(tmp_path):
    with pytest.raises(CheckFailed, match="built-in samples may be unlike"):
        lowered("vit", tmp_path, "int8", accuracy={"probability_shift": 0})


def test_samples_judge_an_fp32_artifact_too(tmp_path):
    _, report = optimized(save_model("bert", tmp_path / "model"), tmp_path, samples=TEXTS)
    assert (report.precision, report.layers, report.accuracy.samples) == ("fp32", [], len(TEXTS))


def test_auto_times_every_candidate_and_delivers_one_that_passes(tmp_path):
    save(from_request(TEXTS), tmp_path / "samples.zip")
    request = OptimizeRequest(
        model_id=str(save_model("bert", tmp_path / "model")),
        precision="auto",
        accuracy={"mean_cosine": 0.999999},
        workloads=[{"name": "short", "lengths": [8]}],
    )

    report = run_pipeline(
        request, tmp_path / "out", tmp_path / "scratch", lambda _: None, tmp_path / "samples.zip"
    )

    fp32, int8 = report.candidates
    assert (report.precision, fp32.delivered, int8.delivered) == ("fp32", True, False)
    assert (fp32.accuracy.passed, int8.accuracy.passed) == (True, False)
    assert int8.speedup.value > 0
    assert int8.size_bytes < fp32.size_bytes
    assert "mean_cosine" in int8.reason
    assert (tmp_path / "out/candidates.svg").is_file()
