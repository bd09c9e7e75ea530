add_subdirectory(fake_nvml)
add_subdirectory(report)

temper_test(outbox_test SOURCES outbox_test.cc DEPS temper_outbox)

add_library(slow_disk MODULE slow_disk.cc)
add_library(bad_disk MODULE bad_disk.cc)
