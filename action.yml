name: onnxkiln
description: Optimize a model on an onnxkiln service, and fail the build if the job or a gate fails.

inputs:
  url:
    description: The service's root, such as https://kiln.example.com.
    required: true
  api-key:
    description: One of the service's ONNXKILN_API_KEYS.
  model:
    description: A Hub id or URL, a path on the server, or an ONNX file or ./folder to upload.
    required: true
  subfolder:
    description: Where in the repository or folder the model lies.
  onnx-file:
    description: The ONNX graph to take, where there are several.
  revision:
    description: A branch, tag or commit of the model.
  task:
    description: Inferred by default.
  precision:
    description: fp32 (the default), fp16, int8, int4 or auto.
  provider:
    description: cpu (the default) or cuda.
  target:
    description: Who loads the artifact. onnxruntime (the default), onnx, transformers.js or genai.
  min-onnxruntime:
    description: The oldest release on which the artifact must be right, in quotes, as "1.20".
  publish:
    description: A Hub repository, OWNER/NAME, to which the service pushes the artifact.
  samples:
    description: A file or folder of samples for the accuracy check, or the id of an upload.
  text-column:
    description: The samples' column that holds the texts. Found by its name by default.
  accuracy:
    description: Bounds of the accuracy check, such as mean_cosine=0.99, one on each line.
  benchmark:
    description: false leaves the timing out.
  force:
    description: true runs the job again even if the service could reuse a result.
  output:
    description: A folder for the artifact. Without it, nothing is downloaded.
  min-speedup:
    description: The least speed-up over the plain export, or over the input graph.
  max-latency-ms:
    description: The highest median latency.
  max-first-token-ms:
    description: The longest time to a generation's first token.
  min-tokens-per-second:
    description: The lowest rate of a generation, after its first token.
  max-size-bytes:
    description: The artifact's largest size.
  min-fused-share:
    description: The least share of attention blocks fused, from 0 to 1.
  max-regression:
    description: The most slowdown since the last commit that passed; 0.05 is 5%.
  gate-workload:
    description: The one workload that the speed gates judge.
  fail-undecided:
    description: true fails a speed gate that noise leaves undecided.
  arguments:
    description: Further arguments of `onnxkiln submit`, one on each line, without shell quoting.

outputs:
  job-id:
    description: The job's id.
    value: ${{ steps.submit.outputs.job-id }}
  verdict:
    description: passed or failed; empty if the job did not succeed.
    value: ${{ steps.submit.outputs.verdict }}
  markdown:
    description: The path of the result as Markdown.
    value: ${{ steps.submit.outputs.markdown }}

runs:
  using: composite
  steps:
    # The workflow's later steps keep their own Python. But then nothing exports LD_LIBRARY_PATH,
    # which this Python needs outside /opt/hostedtoolcache, so each step below sets it for itself.
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        update-environment: false

    # `submit` needs five small libraries, and none of the gigabytes that a worker needs.
    - name: Install the client
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/onnxkiln"
        pip="$RUNNER_TEMP/onnxkiln/bin/pip"
        "$pip" install --quiet -c "$GITHUB_ACTION_PATH/constraints.txt" httpx pydantic rich tenacity typer
        "$pip" install --quiet --no-deps "$GITHUB_ACTION_PATH"

    # Inputs arrive as variables, so that none of them is ever read as shell code.
    - id: submit
      name: Submit the job and wait for it
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        ONNXKILN_URL: ${{ inputs.url }}
        ONNXKILN_API_KEY: ${{ inputs.api-key }}
        MODEL: ${{ inputs.model }}
        REVISION: ${{ inputs.revision }}
        SUBFOLDER: ${{ inputs.subfolder }}
        ONNX_FILE: ${{ inputs.onnx-file }}
        TASK: ${{ inputs.task }}
        PRECISION: ${{ inputs.precision }}
        PROVIDER: ${{ inputs.provider }}
        TARGET: ${{ inputs.target }}
        MIN_ONNXRUNTIME: ${{ inputs.min-onnxruntime }}
        PUBLISH: ${{ inputs.publish }}
        SAMPLES: ${{ inputs.samples }}
        TEXT_COLUMN: ${{ inputs.text-column }}
        ACCURACY: ${{ inputs.accuracy }}
        BENCHMARK: ${{ inputs.benchmark }}
        FORCE: ${{ inputs.force }}
        OUTPUT: ${{ inputs.output }}
        MIN_SPEEDUP: ${{ inputs.min-speedup }}
        MAX_LATENCY_MS: ${{ inputs.max-latency-ms }}
        MAX_FIRST_TOKEN_MS: ${{ inputs.max-first-token-ms }}
        MIN_TOKENS_PER_SECOND: ${{ inputs.min-tokens-per-second }}
        MAX_SIZE_BYTES: ${{ inputs.max-size-bytes }}
        MIN_FUSED_SHARE: ${{ inputs.min-fused-share }}
        MAX_REGRESSION: ${{ inputs.max-regression }}
        GATE_WORKLOAD: ${{ inputs.gate-workload }}
        FAIL_UNDECIDED: ${{ inputs.fail-undecided }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        bin="$RUNNER_TEMP/onnxkiln/bin"
        results=$(mktemp -d "$RUNNER_TEMP/onnxkiln-XXXXXX")
        flags=(--wait --json --markdown "$results/report.md")
        add() { if [ -n "$2" ]; then flags+=("--$1=$2"); fi; }
        add revision "$REVISION"
        add subfolder "$SUBFOLDER"
        add onnx-file "$ONNX_FILE"
        add task "$TASK"
        add precision "$PRECISION"
        add provider "$PROVIDER"
        add target "$TARGET"
        add min-onnxruntime "$MIN_ONNXRUNTIME"
        add publish "$PUBLISH"
        add samples "$SAMPLES"
        add text-column "$TEXT_COLUMN"
        while read -r line; do add accuracy "$line"; done <<<"$ACCURACY"
        case "$FORCE" in
          true | True | TRUE) flags+=(--force) ;;
          false | False | FALSE | "") ;;
          *) echo "error [invalid_value]: force should be true or false." >&2; exit 2 ;;
        esac
        case "$BENCHMARK" in
          false | False | FALSE) flags+=(--no-benchmark) ;;
          true | True | TRUE | "") ;;
          *) echo "error [invalid_value]: benchmark should be true or false." >&2; exit 2 ;;
        esac
        add output "$OUTPUT"
        add min-speedup "$MIN_SPEEDUP"
        add max-latency-ms "$MAX_LATENCY_MS"
        add max-first-token-ms "$MAX_FIRST_TOKEN_MS"
        add min-tokens-per-second "$MIN_TOKENS_PER_SECOND"
        add max-size-bytes "$MAX_SIZE_BYTES"
        add min-fused-share "$MIN_FUSED_SHARE"
        add max-regression "$MAX_REGRESSION"
        add gate-workload "$GATE_WORKLOAD"
        case "$FAIL_UNDECIDED" in
          true | True | TRUE) flags+=(--fail-undecided) ;;
          false | False | FALSE | "") ;;
          *) echo "error [invalid_value]: fail-undecided should be true or false." >&2; exit 2 ;;
        esac
        while read -r line; do
          if [ -n "$line" ]; then flags+=("$line"); fi
        done <<<"$ARGUMENTS"

        status=0
        "$bin/onnxkiln" submit "${flags[@]}" -- "$MODEL" >"$results/job.json" || status=$?

        if [ -s "$results/report.md" ]; then
          cat "$results/report.md" >>"$GITHUB_STEP_SUMMARY"
          echo "markdown=$results/report.md" >>"$GITHUB_OUTPUT"
        fi
        if [ -s "$results/job.json" ]; then
          "$bin/python" -I -c 'import json, sys
        job = json.load(sys.stdin)
        print("job-id=" + job["id"])
        print("verdict=" + (job["verdict"] or ""))' <"$results/job.json" >>"$GITHUB_OUTPUT"
        fi
        exit "$status"
