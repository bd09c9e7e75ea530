temper_library(temper_products SOURCES head.cu products.cu DEPS temper_hopper temper_kernels)
set_target_properties(temper_products PROPERTIES CUDA_ARCHITECTURES 90a-real)
# CUTLASS's headers.
target_include_directories(temper_products SYSTEM PRIVATE "${TEMPER_PREFIX}/include")
