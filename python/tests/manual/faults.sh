NEXT_BLOCK >train.log 2>&1
grep "test accuracy" train.log
