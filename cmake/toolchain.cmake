# The compilers of the environment that ./dev installs.
set(TEMPER_PREFIX "$ENV{TEMPER_PREFIX}" CACHE PATH "The environment that ./dev installs")
set(TEMPER_SITE_PACKAGES "${TEMPER_PREFIX}/lib/python3.12/site-packages")
set(TEMPER_CUDA_ROOT "${TEMPER_SITE_PACKAGES}/nvidia/cu13")

set(CMAKE_PREFIX_PATH "${TEMPER_PREFIX}")
set(CMAKE_C_COMPILER "${TEMPER_PREFIX}/bin/x86_64-conda-linux-gnu-gcc")
set(CMAKE_CXX_COMPILER "${TEMPER_PREFIX}/bin/x86_64-conda-linux-gnu-g++")
set(CMAKE_CUDA_COMPILER "${TEMPER_CUDA_ROOT}/bin/nvcc")
set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
# nvcc looks for its runtime in lib64, and NVIDIA's wheels put it in lib.
set(CMAKE_CUDA_FLAGS_INIT "-L${TEMPER_CUDA_ROOT}/lib")
set(CMAKE_CXX_COMPILER_LAUNCHER "${TEMPER_PREFIX}/bin/ccache")
set(CMAKE_CUDA_COMPILER_LAUNCHER "${TEMPER_PREFIX}/bin/ccache")
