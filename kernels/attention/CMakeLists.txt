temper_library(temper_attention
  SOURCES backward.cu forward.cu key_gradients.cu query_gradients.cu schedule.cc
  DEPS temper_hopper)
set_target_properties(temper_attention PROPERTIES CUDA_ARCHITECTURES 90a-real)
# CUTLASS's headers.
target_include_directories(temper_attention SYSTEM PRIVATE "${TEMPER_PREFIX}/include")
