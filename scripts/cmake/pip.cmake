# For a build that pip started: scripts/packaging/prepare gets the dependencies, and says where they
# are. This comes before project(), since there may be no compiler yet.
if(NOT FTUNE_CUDA)
  set(ENV{FTUNE_CUDA} OFF)
elseif(CMAKE_CUDA_ARCHITECTURES)
  set(ENV{CUDAARCHS} "${CMAKE_CUDA_ARCHITECTURES}")
endif()
execute_process(COMMAND bash ${CMAKE_SOURCE_DIR}/scripts/packaging/prepare ${Python_EXECUTABLE}
                OUTPUT_FILE ${CMAKE_BINARY_DIR}/prepared.txt COMMAND_ERROR_IS_FATAL ANY)

file(STRINGS ${CMAKE_BINARY_DIR}/prepared.txt settings ENCODING UTF-8)
foreach(setting IN LISTS settings)
  string(REGEX MATCH "^([^=]+)=(.*)" setting "${setting}")
  set(${CMAKE_MATCH_1} "${CMAKE_MATCH_2}" CACHE STRING "" FORCE)
endforeach()
set(FTUNE_PYTHON ${Python_EXECUTABLE})
