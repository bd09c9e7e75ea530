add_subdirectory(cli)

# The SDK's messages go beside its source, as in an editable install, for ./dev run and mypy.
file(GLOB protos CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/proto/temper/v1/*.proto")
set(sdk "${CMAKE_CURRENT_SOURCE_DIR}/python")
add_custom_command(OUTPUT "${sdk}/temper/v1/__init__.py"
  COMMAND "${TEMPER_PREFIX}/bin/python" "${sdk}/generate.py" "${sdk}"
  DEPENDS "${sdk}/generate.py" ${protos})
add_custom_target(sdk ALL DEPENDS "${sdk}/temper/v1/__init__.py")
add_dependencies(programs sdk)
add_dependencies(generated sdk)
