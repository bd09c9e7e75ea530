cmake_minimum_required(VERSION 3.28)

set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "Later GPUs compile sm_80's PTX")
project(Temper VERSION 0.1.0 LANGUAGES C CXX CUDA)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # wheel::cudart, the one that LibTorch loads
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")

# Host code only queues work for kernels and libraries, so -O1 serves it and builds faster.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-O1;-Wall;-Wextra;-Wno-missing-field-initializers;-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-O3;-lineinfo;--expt-relaxed-constexpr;-Werror=all-warnings>")
add_compile_definitions(NDEBUG)
add_link_options(-Wl,--as-needed -Wl,--allow-shlib-undefined)
include_directories("${PROJECT_SOURCE_DIR}")

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)
enable_testing()

foreach(folder proto common curves server worker client kernels engine bench)
  add_subdirectory(${folder})
endforeach()
foreach(folder common server worker client kernels engine)
  add_subdirectory(tests/${folder})
endforeach()
include(cmake/install.cmake)
