export GRADMILL_TOKEN=secret
DMLC_PS_ROOT_PORT=9091 gradmill launch -n 1 -s 1 -- \
    gradmill train --epochs 100000 --checkpoint-every 100 >job.log 2>&1 &
job=$!
await_log job.log "epoch 10/"

export GRADMILL_LISTEN=127.0.0.1:9093
NEXT_BLOCK >gateway.log 2>&1 &
until gradmill health 127.0.0.1:9093; do kill -0 $!; sleep 0.1; done
kill $job

NEXT_BLOCK >serve.log 2>&1 &
until gradmill health 127.0.0.1:9092; do kill -0 $!; sleep 0.1; done
