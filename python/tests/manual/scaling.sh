# It trains until a third worker has joined.
cat >train.py <<'END'
import gradmill as gm
import numpy as np

with gm.create("dist_sync") as kv:
    kv.init("w", np.zeros(1, np.float32))
    for step in kv.steps(10**9, parts=4):
        for part in step.parts():
            kv.push("w", np.ones(1, np.float32))
            step.add(grown=kv.num_workers == 3)
        step.commit()
        if step.number == 0:
            print("training", flush=True)
        if step.totals["grown"]:
            break
END
export DMLC_PS_ROOT_URI=127.0.0.1 DMLC_PS_ROOT_PORT=9091 GRADMILL_TOKEN=change-me
NEXT_BLOCK >workers.log 2>&1 &
await_log workers.log "] training"
python train.py
wait $!

NEXT_BLOCK >servers.log 2>&1 &
await_log servers.log "epoch 1/"
NEXT_BLOCK
await_log servers.log "has drained"
