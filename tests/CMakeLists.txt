# tests/LAYER/*_test.cpp becomes the Catch2 program build/tests/LAYER_test. tests/LAYER/*_probe.cpp
# becomes a small program through which the Python tests compare that layer with its peers.
find_package(Catch2 3 REQUIRED)

add_custom_target(tests)

function(ftune_test_program name layer torch)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ftune_${layer})
  ftune_warnings(${name})
  if(torch)
    ftune_precompile_torch(${name})
  else()
    target_compile_options(${name} PRIVATE -O0)  # Quicker to compile, and no slower to run.
  endif()
  add_dependencies(tests ${name})
endfunction()

function(ftune_tests layer)
  cmake_parse_arguments(PARSE_ARGV 1 tests "TORCH" "" "")
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*_test.cpp)
  if(sources)
    ftune_test_program(${layer}_test ${layer} ${tests_TORCH} ${sources})
    target_link_libraries(${layer}_test PRIVATE Catch2::Catch2WithMain)
    add_test(NAME ${layer} COMMAND ${layer}_test)
  endif()
  file(GLOB probes CONFIGURE_DEPENDS ${layer}/*_probe.cpp)
  foreach(probe IN LISTS probes)
    cmake_path(GET probe STEM name)
    ftune_test_program(${name} ${layer} ${tests_TORCH} ${probe})
  endforeach()
endfunction()

foreach(layer support recipe hub text data rewards tools report plan)
  ftune_tests(${layer})
endforeach()
foreach(layer pictures ops weights engine rollout checkpoint stages)
  ftune_tests(${layer} TORCH)
endforeach()
foreach(program ops_test adamw_probe engine_test)
  target_link_libraries(${program} PRIVATE ftune_optim)
endforeach()
target_link_libraries(pictures_probe PRIVATE ftune_model)

# The fuzz targets run briefly here, on seeded mutations. tests/fuzz/run gives them to libFuzzer.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*.cpp)
ftune_test_program(fuzz_test weights FALSE ${fuzz_sources})
target_link_libraries(fuzz_test PRIVATE ftune_data Catch2::Catch2WithMain)
add_test(NAME fuzz COMMAND fuzz_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
