cmake_minimum_required(VERSION 3.25.2)  # The first that knows CUDA's C++20.

option(FTUNE_CUDA "Build the CUDA kernels when nvcc is found" ON)
option(FTUNE_TESTS "Define the test targets" ON)
option(FTUNE_UNITY "Compile sources in groups: quicker from scratch, slower after an edit" OFF)

if(SKBUILD)
  include(scripts/cmake/pip.cmake)
endif()
project(ftune LANGUAGES CXX)
set(FTUNE_VERSION 0.2.0.dev0)  # pyproject.toml has the version too.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

include(scripts/cmake/cuda.cmake)
include(scripts/cmake/dependencies.cmake)
include(scripts/cmake/libtorch.cmake)
include(scripts/cmake/unity.cmake)
include(scripts/cmake/layers.cmake)

add_subdirectory(kernels)
add_subdirectory(lib)
add_subdirectory(apps/ftune)
include(scripts/cmake/install.cmake)
if(FTUNE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
