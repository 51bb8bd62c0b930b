# Without CUDA only the headers remain: lib/ops compiles against them and never calls them.
add_library(ftune_kernels INTERFACE)
target_include_directories(ftune_kernels INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(ftune_kernels INTERFACE FTUNE_WITH_CUDA=$<BOOL:${FTUNE_WITH_CUDA}>)

file(GLOB sources CONFIGURE_DEPENDS *.cu */*.cu)
if(FTUNE_WITH_CUDA AND sources)
  # wgmma assembles for sm_90a alone. That code is never started on another card.
  file(GLOB hopper_only CONFIGURE_DEPENDS */hopper.cu)
  list(REMOVE_ITEM sources ${hopper_only})
  add_library(ftune_hopper OBJECT ${hopper_only})
  set_target_properties(ftune_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  add_library(ftune_cuda STATIC ${sources} $<TARGET_OBJECTS:ftune_hopper>)

  foreach(target ftune_cuda ftune_hopper)
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
    target_compile_options(${target} PRIVATE
                           --expt-relaxed-constexpr -lineinfo -Xfatbin=-compress-all)
    target_link_libraries(${target} PRIVATE deps::cuda)
  endforeach()
  target_link_libraries(ftune_kernels INTERFACE ftune_cuda)
endif()
