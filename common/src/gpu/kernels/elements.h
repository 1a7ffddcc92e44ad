// The element type of one build, which ELEMENT names, and its arithmetic. It mirrors `DType`.

typedef float f32;
typedef double f64;
typedef unsigned short f16;
typedef unsigned short bf16;
typedef int i32;
typedef unsigned int u32;

#define TYPE_f32 0
#define TYPE_f64 1
#define TYPE_f16 2
#define TYPE_bf16 3
#define TYPE_i32 4
#define TYPE_i64 5

#define PASTE(a, b) a##_##b
#define SUFFIXED(a, b) PASTE(a, b)
#define IS(name) (SUFFIXED(TYPE, ELEMENT) == TYPE_##name)

typedef union {
    f32 value;
    u32 bits;
} Float;

FUNCTION f32 widen_bf16(bf16 bits) {
    Float number;
    number.bits = (u32)bits << 16;
    return number.value;
}

// Rounds to nearest, and ties to even.
FUNCTION bf16 narrow_bf16(f32 value) {
    Float number;
    number.value = value;
    if (value != value) return number.bits >> 16 | 0x40;
    return (number.bits + 0x7fff + (number.bits >> 16 & 1)) >> 16;
}

typedef ELEMENT Element;

// Wide is the type in which elements are summed and updated.
#if IS(f16) || IS(bf16)
typedef f32 Wide;
#define widen SUFFIXED(widen, ELEMENT)
#define narrow SUFFIXED(narrow, ELEMENT)
#else
typedef Element Wide;
#define widen(element) (element)
#define narrow(wide) (wide)
#endif

#if IS(i32) || IS(i64)

// Integers wrap, which C promises only of unsigned ones.
FUNCTION Wide plus(Wide a, Wide b) { return (Wide)((u64)a + (u64)b); }
FUNCTION Wide minus(Wide a, Wide b) { return (Wide)((u64)a - (u64)b); }
FUNCTION Wide times(Wide a, Wide b) { return (Wide)((u64)a * (u64)b); }
FUNCTION Wide over(Wide a, Wide b) { return b == 0 ? 0 : b == -1 ? minus(0, a) : a / b; }
FUNCTION Wide root(Wide a) { return a < 0 ? 0 : (Wide)sqrt((f64)a); }

// Rounds towards zero, and saturates.
FUNCTION Wide from_f64(f64 a) {
    const Wide most = (Wide)(~(u64)0 >> (65 - 8 * sizeof(Wide))), least = -most - 1;
    return a != a ? 0 : a >= (f64)most ? most : a <= (f64)least ? least : (Wide)a;
}

#else

FUNCTION Wide plus(Wide a, Wide b) { return a + b; }
FUNCTION Wide minus(Wide a, Wide b) { return a - b; }
FUNCTION Wide times(Wide a, Wide b) { return a * b; }
FUNCTION Wide over(Wide a, Wide b) { return a / b; }
FUNCTION Wide root(Wide a) { return sqrt(a); }
FUNCTION Wide from_f64(f64 a) { return (Wide)a; }

#endif
