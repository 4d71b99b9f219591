from onnxkiln_workers.contract.errors import ErrorInfo
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.jobs.queue.attempts import begin_attempt
from tests.mock_hub import Repo
from tests.service.scripted.scripted_figures import report

PAGE = "https://huggingface.co/acme/reranker"
COMMIT = "c0ffee" + "0" * 34


def test_jobs_are_found_by_url_by_what_the_list_shows_and_by_several_words(home):
    plain, branch, inner, longer = (
        home.jobs.submit(OptimizeRequest(**fields)).id
        for fields in [
            {"model_id": "Acme/Reranker", "precision": "auto"},
            {"model_id": f"{PAGE}/tree/next", "precision": "int8"},
            {"model_id": f"{PAGE}/tree/main/small", "target": "onnx"},
            {"model_id": "acme/reranker-v2", "task": "text-classification"},
        ]
    )
    delivered = report(commit=COMMIT).model_copy(update={"precision": "int8"})
    begin_attempt(home.engine, plain, "worker").succeed(delivered, "key")
    for words, ids in [
        (PAGE, [inner, branch, plain]),
        ("hf.co/ACME/reranker/?library=transformers", [inner, branch, plain]),
        (f"{PAGE}/tree/next", [branch]),
        (f"{PAGE}/tree/main", [inner, plain]),
        (f"{PAGE}/blob/main/small/config.json", [inner]),
        (f"{PAGE}/commit/{COMMIT}", [plain]),
        (f"{PAGE}/tree/main/%00", []),
        ("https://huggingface.co/datasets/acme/reranker", []),
        ("INT8", [branch, plain]),
        ("auto", [plain]),
        ("onnx", [inner]),
        ("fill-mask", [plain]),
        ("classification", [longer]),
        ("v2 acme", [longer]),
        ("reranker\tint8  queued", [branch]),
        (f"int8 {PAGE} succeeded", [plain]),
        ("reranker int4", []),
        (" ".join(map(chr, range(0x4E00, 0x4E00 + 250))), []),
    ]:
        assert [job.id for job in home.jobs.page(JobFilter(q=words)).jobs] == ids, words


def test_a_job_that_failed_on_a_branch_is_found_by_its_commit(home, hub, tmp_path):
    hub.repos["acme/reranker"] = Repo(tmp_path, COMMIT)
    job_id = home.jobs.submit(OptimizeRequest(model_id="acme/reranker")).id
    begin_attempt(home.engine, job_id, "worker").fail(
        ErrorInfo(code="export_failed", message="No.")
    )
    assert [job.id for job in home.jobs.page(JobFilter(q=COMMIT[:8])).jobs] == [job_id]
