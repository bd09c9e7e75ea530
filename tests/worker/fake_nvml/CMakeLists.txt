add_library(fake_nvml SHARED fake_nvml.cc)
target_link_libraries(fake_nvml PRIVATE wheel::cuda_headers)
set_target_properties(fake_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/fake_nvml")
