# All 20 epochs would take most of a minute.
NEXT_BLOCK >train.log 2>&1 &
await_log train.log "epoch 1/20"
