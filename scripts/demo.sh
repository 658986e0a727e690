#!/bin/sh
# What `make demo` runs. The argument is the bin folder of an environment with grpo-launch[train].
set -eu
PATH="$(cd "$1" && pwd):$PATH"

step() {
    printf '\n== %s\n$ %s\n\n' "$1" "$(shift && echo "$*")"
    shift
    "$@"
}

step "The plan for ZeRO-3 with colocated vLLM on two 24 GB GPUs. They need not be here." \
    grpo-launch recipes/demo-zero3.yaml --gpus 2xRTX4090

if python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
    step "A few real training steps on one GPU." grpo-launch recipes/demo.yaml
else
    export OMP_WAIT_POLICY=passive # threads that spin while they wait crawl on a busy machine
    step "A few real training steps. There is no usable GPU here, so they run on the CPU." \
        grpo-launch recipes/demo.yaml --use_cpu true
fi

printf '\nThe trained model is in outputs/demo.\n'
