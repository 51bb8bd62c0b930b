# cmake -DFOLDER=lib/NAME -DALLOWED=a,b -P check_includes.cmake: fails if a file of the folder includes
# a header of any layer but those.
cmake_minimum_required(VERSION 3.25)
string(REPLACE "," ";" allowed ${ALLOWED})
file(GLOB_RECURSE files ${FOLDER}/*.cpp ${FOLDER}/*.hpp)
foreach(file IN LISTS files)
  file(STRINGS ${file} lines REGEX "^#include \"")
  foreach(line IN LISTS lines)
    string(REGEX REPLACE "^#include \"([^/\"]*).*" "\\1" layer "${line}")
    if(NOT layer IN_LIST allowed)
      message(SEND_ERROR "${file}: ${line}: ${layer} is not among the layers below this one. "
                         "lib/CMakeLists.txt has their order.")
    endif()
  endforeach()
endforeach()
