#!/usr/bin/env bash
# accuracy.sh [ARGUMENTS OF pytest-trtllm matrix]: run the matrix as Slurm arrays, one for each
# GPU count, then merge the results. Start it in the project's folder, on a shared file system.
# Choose the partition, account and time with SBATCH_PARTITION and its like.
set -euo pipefail

# A new folder each time, so that no earlier result can stand in for a job that never started.
work=$(mktemp -d "$PWD/accuracy-XXXXXX")
pytest-trtllm matrix --format lines "--trtllm-report=$work/jobs" "$@" > "$work/commands"

cat > "$work/task.sh" <<'TASK'
#!/usr/bin/env bash
exec bash -c "$(sed -n "${SLURM_ARRAY_TASK_ID}p" "$1")"
TASK

while read -r gpus; do
  grep -a "# gpus=$gpus\$" "$work/commands" > "$work/commands-$gpus"
  request=(--nodes=1 --ntasks=1 "--array=1-$(grep -ac '' "$work/commands-$gpus")")
  if [ "$gpus" -gt 0 ]; then
    request+=("--gpus-per-node=$gpus")
  fi
  sbatch --wait "${request[@]}" "--output=$work/%A_%a.log" \
    "$work/task.sh" "$work/commands-$gpus" < /dev/null &
done < <(sed 's/.*# gpus=//' "$work/commands" | sort -un)

# A job that failed or was lost shows in the report, whose exit status is this script's.
wait
pytest-trtllm report "$work/jobs" --output "$work"
