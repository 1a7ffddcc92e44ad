// The product's kernels in plain C, built once for each ELEMENT. A group is a single thread.

#include <string.h>
#include <tgmath.h>

#include "stand_in.h"

typedef struct {
    _Alignas(16) unsigned words[4];
} Vector;

#define GROUP_SIZE 1
#define THREAD 0
#define GROUP stand_in_group
#define GROUPS stand_in_groups
#define RECORD stand_in_record

#define FUNCTION static inline
#define ENTRY(name) void name(const Table *table)
#define TABLE table
#define CONSTANT const
#define SHARED
#define AT(Type, address) (*(Type *)stand_in_memory(address, sizeof(Type), _Alignof(Type)))
#define BARRIER()
#define UNROLL

FUNCTION void store_vector(u64 address, Vector vector) { AT(Vector, address) = vector; }

// Not every C compiler has a 16-bit float.
FUNCTION float widen_f16(unsigned short bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                      : ldexpf(fraction, -24);
    return bits >> 15 ? -size : size;
}

FUNCTION unsigned short narrow_f16(float value) {
    const int sign = signbit(value) ? 0x8000 : 0;
    const float size = fabsf(value);
    if (!(size < 65520)) return sign | (isnan(size) ? 0x7e00 : 0x7c00);
    const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    return sign | (((exponent + 14) << 10) + (int)nearbyintf(ldexpf(size, 10 - exponent)));
}

#include "../../common/src/gpu/kernels/elements.h"
#include "../../common/src/gpu/kernels/kernels.c"
