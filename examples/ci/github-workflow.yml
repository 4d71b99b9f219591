# Copy this to .github/workflows/ of the repository that pins a model's revision in the file
# `model-revision`. Set the variable ONNXKILN_URL and the secret ONNXKILN_API_KEY.
name: Optimize the model

on:
  pull_request:
    paths: [model-revision]
  push:
    branches: [main]
    paths: [model-revision]

permissions:
  contents: read
  pull-requests: write

jobs:
  optimize:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5

      - id: model
        run: echo "revision=$(head -n 1 model-revision)" >>"$GITHUB_OUTPUT"

      - id: onnxkiln
        uses: your-org/onnxkiln@main # The repository that holds your copy of onnxkiln.
        with:
          url: ${{ vars.ONNXKILN_URL }}
          api-key: ${{ secrets.ONNXKILN_API_KEY }}
          model: sentence-transformers/all-MiniLM-L6-v2
          revision: ${{ steps.model.outputs.revision }}
          min-fused-share: 1
          max-regression: 0.1
          output: optimized

      - name: Comment on the pull request
        if: ${{ !cancelled() && github.event_name == 'pull_request' && steps.onnxkiln.outputs.markdown }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          REPORT: ${{ steps.onnxkiln.outputs.markdown }}
        run: gh pr comment "$NUMBER" --body-file "$REPORT"

      - uses: actions/upload-artifact@v4
        with:
          name: optimized-model
          path: optimized
