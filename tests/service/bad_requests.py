"""Mistakes that the request alone shows: as a body, as flags, and the code that both must give."""

BAD_REQUESTS = [
    ({"model_id": "a b/c"}, ["a b/c"], "invalid_model_id"),
    ({"model_id": "a/b", "colour": "red"}, ["a/b", "--colour", "red"], "unknown_field"),
    ({"model_id": "a/b", "provider": "tpu"}, ["a/b", "--provider", "tpu"], "invalid_value"),
    ({"model_id": "a/b", "precision": "fp8"}, ["a/b", "--precision", "fp8"], "invalid_value"),
    ({"model_id": "a/b", "task": "juggling"}, ["a/b", "--task", "juggling"], "unsupported_task"),
    ({"model_id": "a/b", "passes": {"only": ["x"]}}, ["a/b", "--passes", "x"], "invalid_value"),
    (
        {"model_id": "a/b", "workloads": [{"name": "w", "length": 3}]},
        ["a/b", "--workload", '{"name": "w", "length": 3}'],
        "unknown_field",
    ),
]
