#!/bin/bash
# Train on every node of the job, from the environment that sbatch is called in:
#   sbatch scripts/train.sbatch recipes/qwen3-32b-two-nodes.yaml [--KEY VALUE ...]
# Or give the last node to a vLLM server, for a recipe with vllm_mode: server:
#   SERVE='Qwen/Qwen3-32B --tensor_parallel_size 8' sbatch --nodes 3 scripts/train.sbatch RECIPE
#SBATCH --job-name=grpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00

set -euo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

if [[ -n "${SERVE:-}" ]]; then
    if ((${#nodes[@]} < 2)); then
        echo "SERVE takes a node of its own, so ask for at least two." >&2
        exit 2
    fi
    server=${nodes[-1]}
    unset 'nodes[-1]'
    read -ra serve <<<"$SERVE"
    # Whoever reaches this server can replace its weights. Slurm stops it when this script ends.
    srun --nodes=1 --ntasks=1 --nodelist="$server" trl vllm-serve --host "$server" --model "${serve[@]}" &
    set -- "$@" --vllm_server_host "$server" --vllm_server_timeout 1800
fi

# One task on each node. grpo-launch takes the nodes, their ranks and the rendezvous from this step.
srun --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" --nodelist="$(IFS=,; echo "${nodes[*]}")" --label grpo-launch "$@"
