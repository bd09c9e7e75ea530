add_subdirectory(ops/cuda)
