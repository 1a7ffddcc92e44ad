NEXT_BLOCK >job.log 2>&1
grep -F "worker 1 has weights [ 3. -2.]" job.log
