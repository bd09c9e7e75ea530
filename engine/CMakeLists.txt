temper_library(temper_portable_ops
  SOURCES ops/portable/formulas.cc ops/portable/portable_ops.cc
  DEPS wheel::torch)
add_subdirectory(ops/cuda)
