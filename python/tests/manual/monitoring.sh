NEXT_BLOCK >job.log 2>&1 &
await_log job.log "epoch 1/"
grep "page is at http://127.0.0.1:9090" job.log
