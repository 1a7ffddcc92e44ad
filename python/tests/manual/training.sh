NEXT_BLOCK >explicit.log 2>&1
NEXT_BLOCK >saving.log 2>&1
# The first block names the defaults, so both give the same accuracy.
grep -F "$(grep -o "test accuracy: [0-9.]*" explicit.log || echo missing)" saving.log
gradmill checkpoint list | grep round-100

NEXT_BLOCK >fashion.log 2>&1 &
await_log fashion.log "epoch 1/8"
