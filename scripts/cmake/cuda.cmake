# Turns CUDA on when there is an nvcc, and sets FTUNE_WITH_CUDA.
include(CheckLanguage)
if(FTUNE_CUDA)
  check_language(CUDA)
endif()

if(FTUNE_CUDA AND CMAKE_CUDA_COMPILER)
  set(FTUNE_WITH_CUDA ON)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Turing to Hopper, and PTX that newer cards compile at start.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # The one that LibTorch brings is linked instead.
  enable_language(CUDA)
  message(STATUS "ftune: building for the CPU and for CUDA ${CMAKE_CUDA_ARCHITECTURES}")
else()
  set(FTUNE_WITH_CUDA OFF)
  message(NOTICE "ftune: no nvcc was found, or FTUNE_CUDA is off: building for the CPU only")
endif()
