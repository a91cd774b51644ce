# One job on a self-hosted runner, whose Python has TensorRT-LLM and pytest-trtllm. It shows the
# summary on the run's page, and holds the results against those of the last 30 runs.
name: accuracy nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, gpus-8]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/cache/restore@v4
        with:
          path: history
          key: accuracy-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: accuracy-history-
      - run: pytest -m accuracy --trtllm-config accuracy.yaml --trtllm-strict --trtllm-report report
      - if: ${{ !cancelled() }}
        run: |
          cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
          install -D report/results.json "history/$(date -u +%FT%H%M%S)/results.json"
          find history -mindepth 1 -maxdepth 1 | sort | head -n -30 | xargs -r rm -r
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: history
          key: accuracy-history-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        run: |
          [ "$(find history -name results.json | wc -l)" -gt 1 ] || exit 0
          pytest-trtllm compare history --output report || status=$?
          cat report/compare.md >> "$GITHUB_STEP_SUMMARY"
          exit "${status:-0}"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: accuracy
          path: report
