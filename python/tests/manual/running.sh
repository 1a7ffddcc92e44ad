printf '#!/bin/sh\necho "got $1"\nexec gradmill train --epochs 1\n' >my-worker
chmod +x my-worker
NEXT_BLOCK >launch.log 2>&1
grep -F "[worker 3] got --my-flag" launch.log

NEXT_BLOCK >by-hand.log 2>&1
wait
grep "test accuracy" by-hand.log
