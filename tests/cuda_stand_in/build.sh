#!/bin/sh
# Builds the stand-in as FOLDER/libcuda.so.1. Beside it goes a libcuda.so that is of no use, as a
# toolkit's stub is. Usage: build.sh FOLDER
set -eu
here=$(dirname "$0")
compile() { ${CC:-cc} -O1 -fPIC -ffp-contract=off -fno-strict-aliasing "$@"; }

for element in f32 f64 f16 bf16 i32 i64; do
    compile -c -DELEMENT=$element "$here/kernels.c" -o "$1/$element.o"
done
compile -shared -Wl,-soname,libcuda.so.1,-Bsymbolic "$here/driver.c" "$1"/*.o -o "$1/libcuda.so.1" \
    -pthread -ldl -lm
echo 'int cuInit(unsigned flags) { return 34; }' | compile -shared -x c - -o "$1/libcuda.so"
