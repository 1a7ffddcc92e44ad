// The words in which kernels.c is written, for OpenCL.

#pragma OPENCL FP_CONTRACT OFF
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

typedef long i64;
typedef ulong u64;
typedef uint4 Vector;

#define GROUP_SIZE 256
#define THREAD get_local_id(0)
#define GROUP get_group_id(0)
#define GROUPS get_num_groups(0)
#define RECORD get_group_id(1)

#define FUNCTION static inline __attribute__((always_inline))
#define ENTRY(name) \
    __kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void name(__constant Table *table)
#define TABLE table
#define CONSTANT __constant
#define SHARED __local
#define AT(Type, address) (*(__global Type *)(address))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define UNROLL _Pragma("unroll")

FUNCTION void store_vector(u64 address, Vector vector) { AT(Vector, address) = vector; }

FUNCTION float widen_f16(ushort bits) { return vload_half(0, (const half *)&bits); }

FUNCTION ushort narrow_f16(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}
