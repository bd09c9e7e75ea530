temper_library(temper_kernels
  SOURCES adamw.cu block_diagonal.cu column_sums.cu conv_silu.cu cross_entropy.cu dropout.cu
          gated_rms_norm.cu gates.cu lora_backward.cu qk_rotary.cu rms_norm.cu rows.cu scoring.cu
          vectors.cu
  DEPS wheel::cudart)
add_subdirectory(attention)
add_subdirectory(experts)
add_subdirectory(fp8)
add_subdirectory(gated_delta)
add_subdirectory(hopper)
add_subdirectory(gemm)
