// Keeps 128 values where a thread has 32 registers. The build's options must refuse it.
__global__ void __launch_bounds__(1024, 2) SpillingKernel(volatile float* values) {
  constexpr int kCount = 128;
  float kept[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) kept[i] = values[i];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = kept[kCount - 1 - i];
}
