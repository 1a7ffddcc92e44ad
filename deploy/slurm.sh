#!/usr/bin/env bash
# Runs a server and a worker on each node: sbatch --nodes=4 deploy/slurm.sh python train.py
#SBATCH --job-name=gradmill
#SBATCH --exclusive
set -euo pipefail

# The batch script runs on the first node. Jobs that share one get different ports.
export DMLC_PS_ROOT_URI=$SLURMD_NODENAME DMLC_PS_ROOT_PORT=$((20000 + SLURM_JOB_ID % 10000))
export DMLC_NUM_SERVER=$SLURM_JOB_NUM_NODES DMLC_NUM_WORKER=$SLURM_JOB_NUM_NODES
export GRADMILL_TOKEN=${GRADMILL_TOKEN:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')}

# On the node itself its name may stand for loopback, and 0.0.0.0 does not.
gradmill scheduler --root-uri 0.0.0.0 &
scheduler=$!
# Each task takes SLURM_PROCID as its rank.
srun --overlap --ntasks-per-node=1 --label gradmill server &
srun --overlap --ntasks-per-node=1 --label "$@"
wait "$scheduler"
wait
