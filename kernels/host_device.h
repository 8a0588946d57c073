#pragma once

// Marks scalar code that both back ends compile. It is always inlined, so that each CPU target
// vectorises it with its own instruction set.
#ifdef __CUDACC__
#define FP8SERVE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FP8SERVE_HOST_DEVICE inline __attribute__((always_inline))
#endif
