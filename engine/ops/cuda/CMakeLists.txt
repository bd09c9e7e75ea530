temper_library(temper_cuda_ops
  SOURCES cuda_ops.cc device_pack.cc flash_attention.cc gemm.cc gpu.cc hopper_attention.cc
          layout.cc linear.cc uploader.cc
  DEPS temper_attention temper_fp8 temper_kernels temper_gemm temper_gated_delta
       wheel::cublaslt wheel::torch_cuda)
