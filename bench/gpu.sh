#!/usr/bin/env bash
# Checks and measures one GPU. The machine needs only its driver and a gradmill binary.
# Usage: bench/gpu.sh [GRADMILL [DEVICE]]
set -euo pipefail
gradmill=${1:-gradmill}
device=${2:-cuda:0}

echo "== Checks"
"$gradmill" doctor --device "$device"

echo "== Kernels"
"$gradmill" bench kernels --device "$device"

echo "== PyTorch"
if [[ $device == cuda:* ]] && python3 -c 'import torch' 2>/dev/null; then
    python3 "$(dirname "$0")/torch_adam.py" --device "$device"
else
    echo "skipped: it needs a cuda:N device, and PyTorch in python3"
fi

echo "== Training"
weights() { "$gradmill" train --json --device "$1" | grep -o '"weights_sha256":"[0-9a-f]*"'; }
on_device=$(weights "$device")
on_cpu=$(weights cpu)
printf '%s\n' "$on_device on $device" "$on_cpu on cpu"
[[ $on_device == "$on_cpu" ]] || { echo "error: the weights differ" >&2; exit 1; }

echo "== Steps"
for workload in resnet50 many tiny; do
    for each in "$device" cpu; do
        echo "$workload on $each: $("$gradmill" bench $workload --device "$each" | tail -n 1)"
    done
done
