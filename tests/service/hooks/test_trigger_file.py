import re
from pathlib import Path

import pytest

from onnxkiln.hooks.senders import Ignored, Push, Update
from onnxkiln.hooks.trigger_file import load_rules, submissions_for
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.settings import Settings
from tests.service.processes import assert_refused, onnxkiln

EXAMPLE = Path(__file__).parents[3] / "examples/ci/triggers.yml"
RULE = "triggers:\n- sender: github\n  repository: a/b\n  request:\n    model_id: a/b\n"
COMMIT = "c" * 40


def load(tmp_path, text, **settings):
    file = tmp_path / "triggers.yml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_rules(Settings(triggers_file=file, **settings))


def started(rules, sender, repository, ref, **settings):
    push = Push(repository, [Update(ref, COMMIT)], "1")
    return submissions_for(sender, push, rules, Settings(**settings))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "A mapping is needed"),
        ("triggers:\n- github\n", 2, "A mapping is needed"),
        (RULE + "trigers: []\n", 6, "Did you mean 'triggers'"),
        (RULE + "  branch: main\n", 6, "Did you mean 'branches'"),
        (RULE + "  branches: [1.10]\n", 6, "in quotes"),
        (RULE + "  branches: [refs/heads/main]\n", 6, "without refs/"),
        (RULE + "  repository: c/d\n", 6, "given twice"),
        (RULE + "    gates:\n      min_speedup: fast\n", 7, "gates.min_speedup should be"),
        (RULE + "    gates:\n      min_sped_up: 2\n", 7, "Did you mean 'min_speedup'"),
        (RULE + "    workloads:\n    - {name: a, lengths: [1]}\n    - name: b\n", 8, "lengths"),
        (RULE + "    revision: $sha\n", 6, "no $sha"),
        (RULE + "    callback_url: https://example.com\n", 6, "ONNXKILN_CALLBACK_SECRET"),
        (RULE + "    target: tensorrt\n", 6, "transformers.js"),
        (RULE + "    min_onnxruntime: 1.20\n", 6, "in quotes"),
        (RULE + "    publish: a/$name-onnx\n", 6, "ONNXKILN_PUBLISH_TOKEN"),
        (RULE + "\tbranches: [main]\n", 6, "not valid YAML"),
        (RULE + "    task: !!python/name:print\n", 6, "not valid YAML"),
        (RULE.encode() + b"# \xff\n", 6, "not UTF-8"),
        (RULE.replace("github", "gitea"), 2, "'gitea'"),
        (RULE.replace("github", "huggingface"), 5, "names its own model_id"),
        (RULE.replace("model_id: a/b", "task: fill-mask"), 4, "model_id is required"),
        (RULE.replace("model_id: a/b", "model_id: /no-such-folder"), 5, "ONNXKILN_MODEL_ROOTS"),
        (RULE.replace("y: a/b", "y: https://example.com/a/b"), 3, "owner/name"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, line, words):
    with pytest.raises(KilnError) as raised:
        load(tmp_path, text)
    [mistake] = raised.value.message.splitlines()[1:]
    assert mistake.startswith(f"{tmp_path}/triggers.yml:{line}: ") and words in mistake


def test_every_mistake_stops_the_start_at_once(tmp_path):
    (tmp_path / "t.yml").write_text(RULE + "    task: nap\n  tag: v1\n- sender: gitlab\n")
    variables = {"ONNXKILN_HOME": tmp_path / "home", "ONNXKILN_TRIGGERS_FILE": "t.yml"}
    result = onnxkiln("serve", "--port=0", cwd=tmp_path, **variables)
    assert_refused(result, 2, "invalid_triggers")
    assert re.findall(r"t\.yml:(\d+)", result.stderr) == ["6", "7", "8", "8"]


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(KilnError, match="No such file"):
        load_rules(Settings(triggers_file=tmp_path / "missing.yml"))


def test_a_file_may_have_a_bom_windows_line_ends_and_anchors(tmp_path):
    text = RULE.replace("- sender", "- &first\n  sender") + "- {<<: *first, branches: main}\n"
    rules = load(tmp_path, "\ufeff" + text.replace("\n", "\r\n"))
    assert [rule.branches for rule in rules] == [None, ["main"]]


def test_the_example_does_what_it_says():
    rules = load_rules(Settings(triggers_file=EXAMPLE))
    [hub] = started(rules, "huggingface", "acme/bert", "refs/heads/main")
    assert (hub.request.model_id, hub.request.revision) == ("acme/bert", COMMIT)
    assert hub.request.gates.max_regression == 0.1
    [tag] = started(rules, "github", "acme/search", "refs/tags/v1.2")
    assert (tag.request.revision, tag.commit_status) == ("v1.2", None)
    assert started(rules, "gitlab", "acme/ml/embeddings", "refs/heads/release/2")
    for repository, ref in [("other/bert", "refs/heads/main"), ("acme/bert", "refs/heads/dev")]:
        with pytest.raises(Ignored):
            started(rules, "huggingface", repository, ref)


def test_two_jobs_for_one_commit_never_share_a_status(tmp_path):
    rules = load(tmp_path, RULE + RULE.removeprefix("triggers:\n") + "    task: fill-mask\n")
    jobs = started(rules, "github", "a/b", "refs/heads/x", github_token="token")
    assert [job.commit_status.context for job in jobs] == ["onnxkiln/a/b", "onnxkiln/a/b (2)"]


def test_a_rule_names_a_target_a_release_and_where_to_publish(tmp_path):
    listed = {"publish_token": "token", "publish_repositories": "acme/b-onnx"}
    rule = RULE + '    target: onnx\n    min_onnxruntime: "1.20"\n    publish: '
    rules = load(tmp_path, rule + "acme/$name-onnx", **listed)
    [one] = started(rules, "github", "a/b", "refs/heads/main")
    chosen = (one.request.target, one.request.min_onnxruntime, one.request.publish)
    assert chosen == ("onnx", "1.20", "acme/b-onnx")
    with pytest.raises(KilnError, match=":8: publish may not go to acme/c-onnx"):
        load(tmp_path, rule + "acme/c-onnx", **listed)
    with pytest.raises(KilnError, match=r":8: There is no \$commit. Use \$owner or \$name"):
        load(tmp_path, rule + "acme/$commit", **listed)


def test_a_rule_may_choose_a_graph_and_leave_the_benchmark_out(tmp_path):
    fields = "    subfolder: ./small\n    onnx_file: onnx/model_q4.onnx\n    benchmark: false\n"
    [one] = started(load(tmp_path, RULE + fields), "github", "a/b", "refs/heads/main")
    chosen = (one.request.subfolder, one.request.onnx_file, one.request.benchmark)
    assert chosen == ("small", "onnx/model_q4.onnx", False)
    with pytest.raises(KilnError, match=r":9: gates: min_speedup judges the benchmark"):
        load(tmp_path, RULE + fields + "    gates: {min_speedup: 1}\n")
