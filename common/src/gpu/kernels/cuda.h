// The words in which kernels.c is written, for CUDA. build_ptx.py turns contraction off.

typedef long long i64;
typedef unsigned long long u64;
typedef uint4 Vector;

#define GROUP_SIZE 256
#define THREAD threadIdx.x
#define GROUP blockIdx.x
#define GROUPS gridDim.x
#define RECORD blockIdx.y

#define FUNCTION static __device__ __forceinline__
// The table travels with the launch, and is read where it lies.
#define ENTRY(name) \
    extern "C" __global__ void __launch_bounds__(GROUP_SIZE) name(const __grid_constant__ Table table)
#define TABLE (&table)
#define CONSTANT const
#define SHARED __shared__
#define AT(Type, address) (*(Type *)__cvta_global_to_generic(address))
#define BARRIER() __syncthreads()
#define UNROLL _Pragma("unroll")

// Given an assignment, NVRTC stores freshly computed floats one at a time.
FUNCTION void store_vector(u64 address, Vector v) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

FUNCTION float widen_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

FUNCTION unsigned short narrow_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
