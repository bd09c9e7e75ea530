add_subdirectory(gated_delta)
add_subdirectory(kernels)
add_subdirectory(one_sm)
add_subdirectory(cluster)
