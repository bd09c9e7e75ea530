temper_library(temper_fp8 SOURCES norms.cu producers.cu weights.cu DEPS temper_kernels)
# Later GPUs compile sm_90's PTX.
set_target_properties(temper_fp8 PROPERTIES CUDA_ARCHITECTURES 90)
