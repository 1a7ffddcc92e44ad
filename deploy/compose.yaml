# A scheduler, 2 servers and 2 workers, which survive the loss of any one container.
#
#   docker build -f deploy/Dockerfile -t gradmill .
#   export GRADMILL_TOKEN=$(openssl rand -hex 16) GRADMILL_JOB=$(date +%s)
#   docker compose -f deploy/compose.yaml up

x-variables: &variables
  DMLC_PS_ROOT_URI: scheduler
  DMLC_PS_ROOT_PORT: "9091"
  DMLC_NUM_SERVER: "2"
  DMLC_NUM_WORKER: "2"
  PORT: "9091"
  GRADMILL_HTTP: 0.0.0.0:9090
  GRADMILL_TOKEN: ${GRADMILL_TOKEN:?set it to a secret of your own}
  GRADMILL_JOB: ${GRADMILL_JOB:-}
  GRADMILL_REPLICAS: "2"
  GRADMILL_ON_WORKER_LOSS: wait
  GRADMILL_CHECKPOINT_KEEP: "3"

x-node: &node
  image: ${GRADMILL_IMAGE:-gradmill}
  pull_policy: never
  environment: *variables
  restart: on-failure:3
  read_only: true
  cap_drop: [ALL]

x-healthcheck: &healthcheck
  test: [CMD, /usr/local/bin/gradmill, health, "127.0.0.1:9091"]
  interval: 2s
  start_period: 60s

x-server: &server
  <<: *node
  healthcheck: *healthcheck
  volumes: ["checkpoints:/data"]

x-worker: &worker
  <<: *node
  command: [train, "--epochs=${EPOCHS:-50}", --checkpoint-every=200, --resume]

services:
  scheduler:
    <<: *node
    command: [scheduler]
    ports: ["127.0.0.1::9090"]
    healthcheck: *healthcheck
  server-0:
    <<: *server
    command: [server, --server-id=0]
  server-1:
    <<: *server
    command: [server, --server-id=1]
  worker-0:
    <<: *worker
    environment: {<<: *variables, DMLC_WORKER_ID: "0"}
  worker-1:
    <<: *worker
    environment: {<<: *variables, DMLC_WORKER_ID: "1"}

volumes:
  checkpoints:
