# Puts the servers on NVIDIA GPUs. It needs NVIDIA's container toolkit.
#
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up

x-gpu: &gpu
  environment:
    GRADMILL_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  server-0: *gpu
  server-1: *gpu
