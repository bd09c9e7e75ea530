# `cmake --install BUILD --prefix DIR` writes a tree that can be moved, and needs only glibc 2.28
# and, for GPUs, NVIDIA's driver. `--component client` installs the `temper` command alone.
#   bin/           the programs
#   lib/temper/    the parts of ./dev's environment that they load, laid out as they are there
#   share/temper/  docs, examples and deployment files

function(temper_install component)
  foreach(program ${ARGN})
    install(PROGRAMS "$<TARGET_FILE:${program}>" DESTINATION bin COMPONENT ${component})
    # The compiler adds a search path of its own, which INSTALL_RPATH would leave in place.
    install(CODE "
      set(program \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/bin/${program}\")
      file(READ_ELF \"$<TARGET_FILE:${program}>\" RPATH paths RUNPATH later_paths)
      list(APPEND paths \${later_paths})
      list(FILTER paths INCLUDE REGEX \"^${TEMPER_PREFIX}/\")
      list(REMOVE_DUPLICATES paths)
      list(JOIN paths : paths)
      string(REPLACE \"${TEMPER_PREFIX}\" \"$ORIGIN/../lib/temper\" paths \"\${paths}\")
      file(RPATH_SET FILE \"\${program}\" NEW_RPATH \"\${paths}\")"
      COMPONENT ${component})
    list(APPEND built "\"$<TARGET_FILE:${program}>\"")
  endforeach()
  list(JOIN built " " built)
  install(CODE "
    execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
      \"${TEMPER_PREFIX}/bin/python\" \"${PROJECT_SOURCE_DIR}/tools/package_runtime.py\"
      ${component} \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\" ${built})"
    COMPONENT ${component})
endfunction()

temper_install(client temper)
temper_install(services temper-controller temper-worker temper-rank)
install(DIRECTORY deploy docs examples DESTINATION share/temper COMPONENT services
        USE_SOURCE_PERMISSIONS PATTERN out EXCLUDE PATTERN __pycache__ EXCLUDE)
install(FILES README.md DESTINATION share/temper COMPONENT services OPTIONAL)
