add_executable(ftune main.cpp examples.cpp openmp.cpp unknown_command.cpp)
target_link_libraries(ftune PRIVATE ftune_stages CLI11::CLI11)
set(devices "for the CPU only")
if(FTUNE_WITH_CUDA)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  string(REPLACE "-real" "" architectures "${architectures}")
  set(devices "CUDA ${CMAKE_CUDA_COMPILER_VERSION}, GPU architectures ${architectures}")
endif()
target_compile_definitions(ftune PRIVATE
  FTUNE_VERSION="ftune ${FTUNE_VERSION}, LibTorch ${FTUNE_TORCH_VERSION}, ${devices}")
target_compile_options(ftune PRIVATE -O1)  # CLI11 is slow to optimise, and runs once.
ftune_warnings(ftune)
set_target_properties(ftune PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
