temper_library(temper_gemm
  SOURCES fp8.cu fp8_swiglu_backward.cu head.cu linear.cu
  DEPS temper_fp8 temper_hopper temper_kernels)
set_target_properties(temper_gemm PROPERTIES CUDA_ARCHITECTURES 90a-real)
# CUTLASS's headers.
target_include_directories(temper_gemm SYSTEM PRIVATE "${TEMPER_PREFIX}/include")
