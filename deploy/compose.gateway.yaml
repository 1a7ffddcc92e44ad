# Makes each worker a gateway, for a gRPC client on the host such as examples/grpc/client.py.
#
#   docker compose -f deploy/compose.yaml -f deploy/compose.gateway.yaml up

x-gateway: &gateway
  command: [worker, "--listen=0.0.0.0:9092"]
  healthcheck:
    test: [CMD, /usr/local/bin/gradmill, health, "127.0.0.1:9092"]
    interval: 2s
    start_period: 60s

services:
  worker-0:
    <<: *gateway
    ports: ["127.0.0.1:${GATEWAY_PORT_0-9092}:9092"]
  worker-1:
    <<: *gateway
    ports: ["127.0.0.1:${GATEWAY_PORT_1-9093}:9092"]
