temper_library(temper_attention
  SOURCES backward.cu forward.cu key_gradients.cu query_gradients.cu schedule.cc tensor_map.cc
  DEPS wheel::cudart)
set_target_properties(temper_attention PROPERTIES CUDA_ARCHITECTURES 90a-real)
# CUTLASS's headers.
target_include_directories(temper_attention SYSTEM PRIVATE "${TEMPER_PREFIX}/include")
