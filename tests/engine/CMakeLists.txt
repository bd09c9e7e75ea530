add_subdirectory(ops)

file(GLOB sources CONFIGURE_DEPENDS */*_test.cc)
list(FILTER sources EXCLUDE REGEX "/ops/[^/]*$")
temper_test(engine_test SOURCES ${sources} DEPS engine_tasks)
