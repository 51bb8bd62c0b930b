# Every folder of lib/ is one static library, which builds only if it includes no layer above it.

function(ftune_warnings target)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -Wno-restrict>)
endfunction()

# LibTorch's headers take ten seconds a file to parse; all that use them share one precompiled copy.
function(ftune_precompile_torch target)
  target_precompile_headers(${target} REUSE_FROM ftune_tensor)
endfunction()

function(ftune_check_includes name)
  set(allowed ${name} ${ARGN})
  foreach(used IN LISTS ARGN)
    get_property(below GLOBAL PROPERTY ftune_${used}_includes)
    list(APPEND allowed ${below})
  endforeach()
  list(REMOVE_DUPLICATES allowed)
  set_property(GLOBAL PROPERTY ftune_${name}_includes ${allowed})
  list(JOIN allowed "," allowed)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${name}/*.cpp ${name}/*.hpp)
  add_custom_command(
    OUTPUT ${name}.includes DEPENDS ${files} COMMENT "Checking the includes of lib/${name}"
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/${name} -DALLOWED=${allowed}
            -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_includes.cmake
    COMMAND ${CMAKE_COMMAND} -E touch ${name}.includes)
  target_sources(ftune_${name} PRIVATE ${name}.includes)
endfunction()

# ftune_layer(NAME [TORCH] [USES layer...] [LINKS library...]): the library ftune_NAME, from the
# sources under NAME/. It may include the layers that it USES, and theirs. LINKS stay private to it.
function(ftune_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "TORCH" "" "USES;LINKS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_library(ftune_${name} STATIC ${sources})
  ftune_check_includes(${name} ${layer_USES})
  list(TRANSFORM layer_USES PREPEND ftune_)
  target_link_libraries(ftune_${name} PUBLIC ${layer_USES} PRIVATE ${layer_LINKS})
  ftune_warnings(ftune_${name})
  if(FTUNE_UNITY)
    ftune_group_sources(ftune_${name} ${sources})
  endif()
  if(layer_TORCH)
    ftune_precompile_torch(ftune_${name})
  endif()
endfunction()

# Gives `target` the constant ftune::NAME, which holds the text of `file`.
function(ftune_embed target name file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  file(CONFIGURE OUTPUT ${name}.cc @ONLY CONTENT
       "namespace ftune {\nextern const char* const @name@ = R\"text(@text@)text\";\n}\n")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
endfunction()
