temper_library(temper_collective_kernels SOURCES collective.cu DEPS wheel::cudart)
