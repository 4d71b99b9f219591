# Name this file in ONNXKILN_TRIGGERS_FILE. Every rule that matches a push starts a job.
triggers:
  # A push to the Hub names the model and the commit itself.
  - sender: huggingface
    repository: acme/*
    branches: [main]
    request:
      gates: {min_fused_share: 1, max_regression: 0.1}

  # A release tag on GitHub optimizes the model's revision of the same name.
  - sender: github
    repository: acme/search
    tags: ["v*"]
    name: reranker
    request:
      model_id: acme/reranker
      revision: $ref_name
      gates: {max_latency_ms: 20, workload: single}

  - sender: gitlab
    repository: acme/ml/embeddings
    branches: [main, release/*]
    request:
      model_id: acme/embedder
