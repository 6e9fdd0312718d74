// Stands in for libcuda, and prints each launch as a line of JSON.
#include <stdio.h>

#include "cuda.h"

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

// The test passes the kernel's count of parameters as its handle.
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **parameters,
                          void **extra) {
  printf("[%u, %u, %u, %u, %ld", config->gridDimX, config->gridDimY, config->gridDimZ,
         config->blockDimX, (long)config->hStream);
  for (long at = 0; at < (long)kernel; at++) printf(", %ld", *(long *)parameters[at]);
  puts("]");
  fflush(stdout);
  return CUDA_SUCCESS;
}
