temper_library(temper_gated_delta
  SOURCES device.cc gated_delta.cc gradients.cu prepare.cu scan.cu
  DEPS wheel::cudart)
