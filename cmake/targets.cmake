include(GoogleTest)
include(cmake/service.cmake)

# `./dev run` builds `programs`, and `./dev lint` builds `generated`.
add_custom_target(programs)
add_custom_target(generated)

# temper_library(NAME SOURCES file... [DEPS target...])
function(temper_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_DEPS})
  temper_compile_as_service(${name})
endfunction()

# temper_program(NAME SOURCES file... [DEPS target...]): a program for users, in bin/.
function(temper_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_DEPS})
  temper_compile_as_service(${name})
  add_dependencies(programs ${name})
endfunction()

# temper_test(NAME SOURCES file... [DEPS target...]): a GoogleTest program, in bin/.
function(temper_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_DEPS} GTest::gmock_main)
  temper_compile_as_service(${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120)
endfunction()
