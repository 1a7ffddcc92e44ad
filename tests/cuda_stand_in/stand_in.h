// A stand-in for NVIDIA's libcuda, for tests. It is no GPU and no model of one's speed.
//
// It runs the kernel text on the host, and aborts on any call or access that a real driver would
// reject or that would be undefined. It runs a stream's work as late as it may: only when an event
// behind that work is waited for. So work that lacks a wait sees the wrong numbers every time.
//
// STAND_IN_DEVICES   the number of devices; by default 1
// STAND_IN_BYTES     the memory of each; by default 8 GiB
// STAND_IN_TRACE     1 logs every launch
// STAND_IN_FAULT     "forget-waits" ignores cuStreamWaitEvent, "old" reports CUDA 11, and any other
//                    word is the name of a kernel that crashes the device

#include <stdbool.h>
#include <stddef.h>

typedef long long i64;
typedef unsigned long long u64;

// The place in the grid of the group that is running.
extern u64 stand_in_group, stand_in_groups, stand_in_record;

// The host's view of these bytes of the running device. It aborts if they are out of bounds.
void *stand_in_memory(u64 address, size_t bytes, size_t alignment);
