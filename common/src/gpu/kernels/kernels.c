// The kernels, for CUDA and OpenCL alike. Each is the twin of one in device/cpu, and does the same
// operations in the same order. The text is built once for each element type, after cuda.h or
// opencl.h, and elements.h.
//
// A kernel's only argument is a table, which launch.rs packs. Row RECORD of the grid works on one
// record of it, so one launch serves many slices.

typedef struct {
    u64 shared[16];
    u64 records[496];
} Table;

#define KERNEL(name) ENTRY(SUFFIXED(name, ELEMENT))
#define MY(Record) ((CONSTANT Record *)TABLE->records + RECORD)

// A number in the low bytes of a word.
typedef union {
    Wide value;
    u64 word;
} Scalar;

// A thread takes a pack of consecutive elements at a time: those from `first`, of `length` in all.
#define LANES ((int)(sizeof(Vector) / sizeof(Element)))
#define EACH_PACK(lanes)                                                             \
    for (u64 first = ((u64)GROUP * GROUP_SIZE + THREAD) * (lanes); first < length; \
         first += (u64)GROUPS * GROUP_SIZE * (lanes))
#define PACK(Type, lanes)                                        \
    union {                                                      \
        Vector vectors[(lanes) * sizeof(Type) / sizeof(Vector)]; \
        Type at[lanes];                                          \
    }
#define COUNT(array) ((int)(sizeof(array) / sizeof(array[0])))
#define EACH(index, array) UNROLL for (int index = 0; index < COUNT(array); index++)

// A pack moves 16 bytes at a time, except at the end of a tensor and in a view at an odd offset.
#define IS_WHOLE(pack, address) (first + COUNT(pack.at) <= length && (address) % sizeof(Vector) == 0)
#define VECTOR(Type, address, i) ((address) + first * sizeof(Type) + i * sizeof(Vector))
#define LANE_AT(Type, address, i) AT(Type, (address) + (first + i) * sizeof(Type))
#define LOAD(Type, pack, address)                                                         \
    if (IS_WHOLE(pack, address)) {                                                        \
        EACH(i, pack.vectors) pack.vectors[i] = AT(Vector, VECTOR(Type, address, i));     \
    } else {                                                                              \
        EACH(i, pack.at) pack.at[i] = first + i < length ? LANE_AT(Type, address, i) : 0; \
    }
#define STORE(Type, pack, address)                                                       \
    if (IS_WHOLE(pack, address)) {                                                       \
        EACH(i, pack.vectors) store_vector(VECTOR(Type, address, i), pack.vectors[i]);   \
    } else {                                                                             \
        EACH(i, pack.at) if (first + i < length) LANE_AT(Type, address, i) = pack.at[i]; \
    }

// ---- Sum ----

typedef struct {
    u64 address;
    Scalar weight;
} Term;

typedef struct {
    u64 length, total;
    u64 resume, divide;
    Scalar divisor;
    u64 count;
    Term terms[4];
} Sum;

KERNEL(sum) {
    CONSTANT Sum *sum = MY(Sum);
    const u64 length = sum->length;
    EACH_PACK(LANES) {
        PACK(Wide, LANES) total;
        EACH(lane, total.at) total.at[lane] = 0;
        if (sum->resume) LOAD(Wide, total, sum->total)
        EACH(index, sum->terms) if (index < sum->count) {
            PACK(Element, LANES) term;
            LOAD(Element, term, sum->terms[index].address)
            EACH(lane, total.at) {
                const Wide value = times(widen(term.at[lane]), sum->terms[index].weight.value);
                // Adding to zero would lose the sign of a negative zero.
                total.at[lane] = index > 0 || sum->resume ? plus(total.at[lane], value) : value;
            }
        }
        if (sum->divide) EACH(lane, total.at) total.at[lane] = over(total.at[lane], sum->divisor.value);
        STORE(Wide, total, sum->total)
    }
}

// ---- Cast ----

// Eight elements of any type fill whole vectors.
#define CAST_LANES 8

typedef struct {
    u64 length, target, source, source_type;
} Cast;

#define CAST_FROM(Type, widened)                                                    \
    case TYPE_##Type: {                                                             \
        PACK(Type, CAST_LANES) source;                                              \
        LOAD(Type, source, cast->source)                                            \
        EACH(i, source.at) target.at[i] = narrow(from_f64(widened(source.at[i]))); \
        break;                                                                      \
    }

KERNEL(cast) {
    CONSTANT Cast *cast = MY(Cast);
    const u64 length = cast->length;
    EACH_PACK(CAST_LANES) {
        PACK(Element, CAST_LANES) target;
        switch (cast->source_type) {
            default:
            CAST_FROM(f32, )
            CAST_FROM(f64, )
            CAST_FROM(f16, widen_f16)
            CAST_FROM(bf16, widen_bf16)
            CAST_FROM(i32, )
            CAST_FROM(i64, )
        }
        STORE(Element, target, cast->target)
    }
}

// ---- Elementwise arithmetic ----

// In the order of `Formula` in work.rs.
enum { ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM, ADD_SCALED, SIGN, SQRT, FILL };

typedef struct {
    u64 length, target;
    // 0 stands for the scalar.
    u64 other;
    u64 formula;
    Scalar scalar;
} Map;

FUNCTION Wide apply(u64 formula, Wide x, Wide y, Wide scalar) {
    switch (formula) {
        case ADD: return plus(x, y);
        case SUB: return minus(x, y);
        case MUL: return times(x, y);
        case DIV: return over(x, y);
        case MAXIMUM: return x > y ? x : x <= y ? y : plus(x, y);
        case MINIMUM: return x < y ? x : x >= y ? y : plus(x, y);
        case ADD_SCALED: return plus(x, times(y, scalar));
        case SIGN: return x > 0 ? 1 : x < 0 ? -1 : x;
        case SQRT: return root(x);
        default: return y;
    }
}

KERNEL(map) {
    CONSTANT Map *map = MY(Map);
    const u64 length = map->length;
    EACH_PACK(LANES) {
        PACK(Element, LANES) x, y;
        EACH(lane, x.at) x.at[lane] = y.at[lane] = 0;
        if (map->formula != FILL) LOAD(Element, x, map->target)
        if (map->other) LOAD(Element, y, map->other)
        EACH(lane, x.at) {
            const Wide other = map->other ? widen(y.at[lane]) : map->scalar.value;
            x.at[lane] = narrow(apply(map->formula, widen(x.at[lane]), other, map->scalar.value));
        }
        STORE(Element, x, map->target)
    }
}

#if IS(f32) || IS(f64)

// ---- Squared norm ----

// Element i goes to running sum i mod 1024, and the sums are then added as a tree.
#define NORM_SUMS 1024
#define NORM_LANES 4

typedef struct {
    u64 length, values, result;
} Norm;

// One group takes a whole record.
KERNEL(norm) {
    SHARED f64 sums[NORM_SUMS];
    CONSTANT Norm *norm = MY(Norm);
    const u64 length = norm->length;
    for (int start = THREAD * NORM_LANES; start < NORM_SUMS; start += GROUP_SIZE * NORM_LANES) {
        f64 mine[NORM_LANES] = {0};
        for (u64 first = start; first < length; first += NORM_SUMS) {
            PACK(Wide, NORM_LANES) values;
            LOAD(Wide, values, norm->values)
            EACH(lane, mine) mine[lane] += (f64)values.at[lane] * (f64)values.at[lane];
        }
        EACH(lane, mine) sums[start + lane] = mine[lane];
    }
    for (int width = NORM_SUMS / 2; width > 0; width /= 2) {
        BARRIER();
        for (int i = THREAD; i < width; i += GROUP_SIZE) sums[i] += sums[i + width];
    }
    if (THREAD == 0) AT(f64, norm->result) = sums[0];
}

// ---- Optimizers ----

// The shared part of the table. optim/scalars.rs has the formulas.
typedef struct {
    Wide scale, decay_before_clip, clip, decay_after_clip, l1;
    union {
        struct { Wide rate; } sgd;
        struct { Wide momentum, gain, rate, lookahead; } momentum;
        struct { Wide keep, rate, eps_inside, eps_outside; } adagrad;
        struct { Wide alpha, fade, eps_inside, eps_outside, momentum, gain, rate, bound; } rmsprop;
        struct { Wide beta1, fade1, beta2, fade2, keep, rate, eps; } adam;
        struct { Wide rate, beta, threshold, l2; } ftrl;
    } rule;
} Step;

typedef struct {
    u64 length, weights;
    // The new weights go to `fresh`, which may be the gradient's own memory.
    u64 gradient, fresh;
    u64 state[3];
} Update;

FUNCTION Wide limit(Wide x, Wide bound) {
    x = x > bound ? bound : x;
    return x < -bound ? -bound : x;
}

FUNCTION Wide regularized(CONSTANT Step *step, Wide g, Wide w) {
    const Wide clipped = limit(step->scale * g + step->decay_before_clip * w, step->clip);
    return clipped + step->decay_after_clip * w + (w < 0 ? -step->l1 : w > 0 ? step->l1 : 0);
}

// Defines a kernel, and opens its rule: from gradient `g`, weight `w` and `state`, the new weight.
#define OPTIMIZER(name, slots)                                                        \
    FUNCTION Wide name##_rule(CONSTANT Step *step, Wide g, Wide w, Wide *state);      \
    KERNEL(name) {                                                                    \
        CONSTANT Step *step = (CONSTANT Step *)TABLE->shared;                         \
        CONSTANT Update *update = MY(Update);                                         \
        const u64 length = update->length;                                            \
        EACH_PACK(LANES) {                                                            \
            PACK(Wide, LANES) weights, fresh, packs[3];                               \
            LOAD(Wide, weights, update->weights)                                      \
            LOAD(Wide, fresh, update->gradient)                                       \
            EACH(s, packs) if (s < slots) LOAD(Wide, packs[s], update->state[s])      \
            EACH(lane, fresh.at) {                                                    \
                Wide state[3], w = weights.at[lane];                                  \
                EACH(s, packs) if (s < slots) state[s] = packs[s].at[lane];           \
                fresh.at[lane] = name##_rule(step, regularized(step, fresh.at[lane], w), w, state); \
                EACH(s, packs) if (s < slots) packs[s].at[lane] = state[s];           \
            }                                                                         \
            STORE(Wide, fresh, update->fresh)                                         \
            EACH(s, packs) if (s < slots) STORE(Wide, packs[s], update->state[s])     \
        }                                                                             \
    }                                                                                 \
    FUNCTION Wide name##_rule(CONSTANT Step *step, Wide g, Wide w, Wide *state)

#define K (step->rule.sgd)
OPTIMIZER(sgd, 0) { return w - K.rate * g; }
#undef K

#define K (step->rule.momentum)
OPTIMIZER(momentum, 1) {
    const Wide velocity = state[0] = K.momentum * state[0] + K.gain * g;
    return w - (K.rate * velocity + K.lookahead * g);
}
#undef K

#define K (step->rule.adagrad)
OPTIMIZER(adagrad, 1) {
    const Wide squares = state[0] = state[0] + g * g;
    return K.keep * w - K.rate * g / (root(squares + K.eps_inside) + K.eps_outside);
}
#undef K

#define K (step->rule.rmsprop)
FUNCTION Wide rms_direction(CONSTANT Step *step, Wide g, Wide *square, Wide mean) {
    *square = K.alpha * *square + K.fade * (g * g);
    const Wide variance = *square - mean * mean;
    return K.gain * g / (root((variance > 0 ? variance : 0) + K.eps_inside) + K.eps_outside);
}

OPTIMIZER(rmsprop, 1) { return limit(w - K.rate * rms_direction(step, g, state, 0), K.bound); }

OPTIMIZER(rmsprop_momentum, 2) {
    const Wide velocity = state[1] = K.momentum * state[1] + rms_direction(step, g, state, 0);
    return limit(w - K.rate * velocity, K.bound);
}

OPTIMIZER(rmsprop_centered, 3) {
    const Wide mean = state[2] = K.alpha * state[2] + K.fade * g;
    const Wide velocity = state[1] = K.momentum * state[1] + rms_direction(step, g, state, mean);
    return limit(w - K.rate * velocity, K.bound);
}
#undef K

#define K (step->rule.adam)
OPTIMIZER(adam, 2) {
    const Wide mean = state[0] = K.beta1 * state[0] + K.fade1 * g;
    const Wide square = state[1] = K.beta2 * state[1] + K.fade2 * (g * g);
    return K.keep * w - K.rate * mean / (root(square) + K.eps);
}

OPTIMIZER(amsgrad, 3) {
    const Wide mean = state[0] = K.beta1 * state[0] + K.fade1 * g;
    const Wide square = state[1] = K.beta2 * state[1] + K.fade2 * (g * g);
    const Wide largest = state[2] = square > state[2] ? square : state[2];
    return K.keep * w - K.rate * mean / (root(largest) + K.eps);
}
#undef K

#define K (step->rule.ftrl)
OPTIMIZER(ftrl, 2) {
    const Wide before = root(state[1]), after = root(state[1] = state[1] + g * g);
    const Wide z = state[0] = state[0] + (g - (after - before) * w / K.rate);
    const Wide excess = z - limit(z, K.threshold);
    const Wide divisor = (K.beta + after) / K.rate + K.l2;
    return excess == 0 || divisor == 0 ? 0 : -excess / divisor;
}
#undef K

#endif
