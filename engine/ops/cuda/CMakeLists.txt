temper_library(temper_cuda_ops
  SOURCES cuda_ops.cc device_pack.cc flash_attention.cc gpu.cc hopper_attention.cc
          layout.cc linear.cc products.cc uploader.cc
  DEPS temper_attention temper_fp8 temper_kernels temper_products temper_gated_delta
       wheel::cublaslt wheel::torch_cuda)
