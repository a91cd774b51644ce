# Four shards on like self-hosted runners, whose Python has TensorRT-LLM and pytest-trtllm.
# Copy it to .github/workflows/. To balance the shards, commit a merged results.json and name it
# in the setting trtllm_durations.
name: accuracy shards

on:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    runs-on: [self-hosted, gpus-8]
    steps:
      - uses: actions/checkout@v5
      - env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        run: |
          pytest -m accuracy -n auto --trtllm-config accuracy.yaml --trtllm-backend tensorrt-llm \
            --trtllm-strict --trtllm-shard "$SHARD" --trtllm-report report
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.shard }}
          path: report
          overwrite: true

  report:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: [self-hosted, gpus-0]
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: results-*
          path: ${{ runner.temp }}/jobs
      - run: pytest-trtllm report "$RUNNER_TEMP/jobs"
