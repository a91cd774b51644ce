# One job for each engine configuration, on self-hosted runners labelled gpus-1, gpus-2 and so on
# whose Python has TensorRT-LLM and pytest-trtllm. Copy it to .github/workflows/.
name: accuracy matrix

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      select:
        description: Which tests, as for pytest -m
        default: accuracy

permissions:
  contents: read

jobs:
  plan:
    # Needs no GPU and no TensorRT-LLM, but must see the same checkpoints as the jobs.
    runs-on: [self-hosted, gpus-0]
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
      - id: plan
        # Text reaches a script only through the environment, where it cannot become code.
        env:
          SELECT: ${{ inputs.select || 'accuracy' }}
        run: |
          matrix=$(pytest-trtllm matrix --max-jobs 16 -m "$SELECT" \
            --trtllm-config accuracy.yaml --trtllm-backend tensorrt-llm)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  test:
    needs: plan
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: [self-hosted, "gpus-${{ matrix.gpus }}"]
    steps:
      - uses: actions/checkout@v5
      - env:
          COMMAND: ${{ matrix.command }}
        run: bash -c "$COMMAND"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.name }}
          path: ${{ matrix.report }}
          overwrite: true

  report:
    # Make this the required check: it fails when a job's results are missing, too.
    needs: test
    if: ${{ !cancelled() }}
    runs-on: [self-hosted, gpus-0]
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: results-*
          path: ${{ runner.temp }}/jobs
      - run: pytest-trtllm report "$RUNNER_TEMP/jobs" --output "$RUNNER_TEMP/merged"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: accuracy
          path: ${{ runner.temp }}/merged
          overwrite: true
