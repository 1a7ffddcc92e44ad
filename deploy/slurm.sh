#!/usr/bin/env bash
# Runs a server and a worker on each node: sbatch --nodes=4 deploy/slurm.sh python train.py
#SBATCH --job-name=gradmill
#SBATCH --exclusive
set -euo pipefail

# The batch script runs on the first node. Jobs that share one get different ports.
export DMLC_PS_ROOT_URI=$SLURMD_NODENAME DMLC_PS_ROOT_PORT=$((20000 + SLURM_JOB_ID % 10000))
export DMLC_NUM_SERVER=$SLURM_JOB_NUM_NODES DMLC_NUM_WORKER=$SLURM_JOB_NUM_NODES
export GRADMILL_TOKEN=${GRADMILL_TOKEN:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')}
export GRADMILL_JOB=slurm-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
# A node's worker gets its first GPU. If it uses more, set this to their number or to "all".
export GRADMILL_RESERVED_GPUS=${GRADMILL_RESERVED_GPUS:-1}

gradmill scheduler &
scheduler=$!
# Each task takes SLURM_PROCID as its rank.
srun --overlap --ntasks-per-node=1 --label gradmill server &
srun --overlap --ntasks-per-node=1 --label "$@"
wait "$scheduler"
wait
