add_subdirectory(gated_delta)
add_subdirectory(kernels)
