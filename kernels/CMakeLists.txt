# Without CUDA only the headers remain: lib/ops compiles against them and never calls them.
add_library(ftune_kernels INTERFACE)
target_include_directories(ftune_kernels INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(ftune_kernels INTERFACE FTUNE_WITH_CUDA=$<BOOL:${FTUNE_WITH_CUDA}>)

file(GLOB sources CONFIGURE_DEPENDS *.cu attention/*.cu)
if(FTUNE_WITH_CUDA AND sources)
  add_library(ftune_cuda STATIC ${sources})
  target_include_directories(ftune_cuda PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(ftune_cuda PRIVATE --expt-relaxed-constexpr -lineinfo)
  target_link_libraries(ftune_cuda PRIVATE deps::cuda)
  target_link_libraries(ftune_kernels INTERFACE ftune_cuda)
endif()
