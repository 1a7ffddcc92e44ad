# A job that starts with 2 servers and 2 workers, and can grow and shrink while it runs.
#
#   export GRADMILL_TOKEN=$(openssl rand -hex 16) GRADMILL_JOB=$(date +%s)
#   docker compose -f deploy/compose.elastic.yaml up --detach
#   docker compose -f deploy/compose.elastic.yaml up --detach --scale worker=5 --scale server=3

x-node: &node
  image: ${GRADMILL_IMAGE:-gradmill}
  pull_policy: never
  restart: on-failure:3
  read_only: true
  cap_drop: [ALL]
  environment:
    DMLC_PS_ROOT_URI: scheduler
    DMLC_PS_ROOT_PORT: "9091"
    DMLC_NUM_SERVER: "2"
    DMLC_NUM_WORKER: "2"
    GRADMILL_MAX_SERVERS: "4"
    GRADMILL_MAX_WORKERS: "8"
    GRADMILL_REPLICAS: "2"
    GRADMILL_HTTP: 0.0.0.0:9090
    GRADMILL_TOKEN: ${GRADMILL_TOKEN:?set it to a secret of your own}
    GRADMILL_JOB: ${GRADMILL_JOB:-}
    GRADMILL_CHECKPOINT_KEEP: "3"

services:
  scheduler:
    <<: *node
    command: [scheduler]
    ports: ["127.0.0.1::9090"]
  server:
    <<: *node
    command: [server]
    volumes: ["checkpoints:/data"]
    # A server that is stopped first moves its shards away.
    stop_grace_period: 10m
    deploy: {replicas: 2}
  worker:
    <<: *node
    command: [train, "--epochs=${EPOCHS:-5000}", --parts=8, --checkpoint-every=2000, --resume]
    deploy: {replicas: 2}

volumes:
  checkpoints:
