# Imports LibTorch from a PyTorch wheel as deps::torch, and the wheel's CUDA runtime and cuBLAS as
# deps::cuda. find_package(Torch) would want a CUDA toolkit even for a CPU build, and sets
# architecture flags of its own.
ftune_package_folder(torch_root torch FTUNE_TORCH)
if(NOT EXISTS "${torch_root}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "${FTUNE_PYTHON} has no PyTorch. Install it there, set FTUNE_PYTHON to a "
                      "Python that has it, or run scripts/build.")
endif()
file(READ ${torch_root}/version.py versions)
string(REGEX REPLACE ".*__version__ = '([^']*)'.*" "\\1" FTUNE_TORCH_VERSION "${versions}")
string(REGEX MATCH "^[0-9]+\\.[0-9]+" release ${FTUNE_TORCH_VERSION})
if(release VERSION_LESS 2.10)
  message(FATAL_ERROR "${torch_root} is PyTorch ${release}, and ftune needs 2.10 or later.")
endif()

add_library(deps::torch INTERFACE IMPORTED)
target_link_libraries(deps::torch INTERFACE
  ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libc10.so)
# Searched last, because the wheel has its own copies of fmt and other libraries.
target_compile_options(deps::torch INTERFACE "SHELL:-idirafter \"${torch_root}/include\"")

# The headers of c10d, LibTorch's collectives.
add_library(deps::c10d INTERFACE IMPORTED)
target_compile_definitions(deps::c10d INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_compile_options(deps::c10d INTERFACE
  "SHELL:-idirafter \"${torch_root}/include/torch/csrc/api/include\"")
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT c10d/gloo/${header}.h
       CONTENT "#include <gloo/declarations.h>\n")
endforeach()
configure_file(${CMAKE_CURRENT_LIST_DIR}/gloo_declarations.h.in c10d/gloo/declarations.h COPYONLY)
target_include_directories(deps::c10d INTERFACE ${CMAKE_CURRENT_BINARY_DIR}/c10d)

if(FTUNE_WITH_CUDA)
  string(REGEX MATCH "^[0-9]+" cuda_major ${CMAKE_CUDA_COMPILER_VERSION})
  if(NOT versions MATCHES "\ncuda[^=]*= '${cuda_major}\\.")
    message(FATAL_ERROR "nvcc is of CUDA ${cuda_major}, but PyTorch ${FTUNE_TORCH_VERSION} isn't. "
                        "Install one that is, or pass -DFTUNE_CUDA=OFF.")
  endif()
  add_library(deps::cuda INTERFACE IMPORTED)
  target_include_directories(deps::cuda INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # NVIDIA's wheels for CUDA 13 share a folder, and those for 12 have one each.
  set(wheels cu${cuda_major})
  if(cuda_major EQUAL 12)
    set(wheels cuda_runtime cublas cusparse cusolver)
  endif()
  list(TRANSFORM wheels PREPEND ${torch_root}/../nvidia/)
  find_file(toolkit_cublas cublas_v2.h PATHS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
            NO_DEFAULT_PATH NO_CACHE)
  if(NOT toolkit_cublas)  # It is only the compiler, as from scripts/setup.
    list(TRANSFORM wheels APPEND /include OUTPUT_VARIABLE wheel_headers)
    target_include_directories(deps::cuda INTERFACE ${wheel_headers})
  endif()
  foreach(name cudart cublas cublasLt)
    find_library(${name}_LIBRARY lib${name}.so.${cuda_major} REQUIRED
                 HINTS ${wheels} ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} PATH_SUFFIXES lib)
    target_link_libraries(deps::cuda INTERFACE ${${name}_LIBRARY})
  endforeach()
  find_path(nccl_INCLUDE_DIR nccl.h REQUIRED HINTS ${torch_root}/../nvidia/nccl/include)
  target_include_directories(deps::c10d INTERFACE ${nccl_INCLUDE_DIR})
  target_compile_definitions(deps::c10d INTERFACE USE_C10D_NCCL)
  # libtorch_cuda registers its kernels when it is loaded, so the linker must not drop it.
  target_link_libraries(deps::torch INTERFACE deps::cuda ${torch_root}/lib/libc10_cuda.so
    "-Wl,--push-state,--no-as-needed" ${torch_root}/lib/libtorch_cuda.so "-Wl,--pop-state")
endif()
