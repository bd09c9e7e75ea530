add_subdirectory(fake_nvml)
add_subdirectory(report)

add_library(slow_disk MODULE slow_disk.cc)
