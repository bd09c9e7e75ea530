#!/usr/bin/env bash
# Joins each node of an allocation to a running controller as a worker, until the allocation ends.
#
#   export TEMPER_CONTROLLER=head:7470 TEMPER_CA=/shared/ca.pem TEMPER_CACHE_DIR=/shared/cache
#   sbatch --nodes=4 --gpus-per-node=8 --time=8:00:00 workers.sbatch --token-file ~/worker.token
#
# Arguments go to temper-worker, which must be on PATH. Ten minutes before the time limit, the
# workers have their jobs save, and those return to the controller's queue.
#SBATCH --job-name=temper-workers
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@600
# One node's failure must not take the others away.
#SBATCH --no-kill
set -euo pipefail

: "${TEMPER_CONTROLLER:?name the controller as HOST:PORT}"
: "${TEMPER_CACHE_DIR:?name a folder for token shards that all workers share}"

# Runs on each node. The shell outlives SIGTERM, to remove the worker's folder afterwards.
work() {
  state=$(mktemp -d)
  trap 'rm -rf "$state"' EXIT
  trap : TERM
  temper-worker --name "$SLURMD_NODENAME-$SLURM_JOB_ID" --state-dir "$state" "$@"
}

# scancel signals this shell too, and its exit would end the workers before they have saved.
trap : TERM
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none --label \
  bash -c "$(declare -f work); work \"\$@\"" work "$@"
