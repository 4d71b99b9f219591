# Add this to the .gitlab-ci.yml of the project that pins a model's revision in the file
# `model-revision`. Set the CI/CD variables ONNXKILN_URL and, masked, ONNXKILN_API_KEY.
optimize:
  image: python:3.11
  timeout: 1h
  variables:
    # The repository that holds your copy of onnxkiln.
    ONNXKILN_SOURCE: git+https://gitlab.example.com/your-org/onnxkiln.git
    MODEL: sentence-transformers/all-MiniLM-L6-v2
  rules:
    - changes: [model-revision]
  before_script:
    # `submit` needs five small libraries, and none of the gigabytes that a worker needs.
    - pip install --quiet httpx pydantic rich tenacity typer
    - pip install --quiet --no-deps "$ONNXKILN_SOURCE"
  script:
    - >-
      onnxkiln submit "$MODEL" --revision "$(head -n 1 model-revision)" --wait
      --min-fused-share 1 --max-regression 0.1 -o optimized --markdown onnxkiln.md
  artifacts:
    when: always
    paths: [onnxkiln.md, optimized]
