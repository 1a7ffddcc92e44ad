#!/bin/sh
# Builds the stand-in as FOLDER/libcuda.so. Usage: build.sh FOLDER
set -eu
here=$(dirname "$0")
compile() { ${CC:-cc} -O1 -fPIC -ffp-contract=off -fno-strict-aliasing "$@"; }

for element in f32 f64 f16 bf16 i32 i64; do
    compile -c -DELEMENT=$element "$here/kernels.c" -o "$1/$element.o"
done
compile -shared -Wl,-soname,libcuda.so,-Bsymbolic "$here/driver.c" "$1"/*.o -o "$1/libcuda.so" \
    -pthread -ldl -lm
