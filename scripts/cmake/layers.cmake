# Every folder of lib/ is one static library, so that the linker enforces the order of layers.

function(ftune_warnings target)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -Wno-restrict>)
endfunction()

# LibTorch's headers take ten seconds a file to parse; all that use them share one precompiled copy.
function(ftune_precompile_torch target)
  target_precompile_headers(${target} REUSE_FROM ftune_tensor)
endfunction()

# ftune_layer(NAME [TORCH] [USES layer...] [LINKS library...]): the library ftune_NAME, from the
# sources under NAME/. USES are the layers that it may include; LINKS stay private to it.
function(ftune_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "TORCH" "" "USES;LINKS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  if(NOT sources)
    add_library(ftune_${name} INTERFACE)
    return()
  endif()
  add_library(ftune_${name} STATIC ${sources})
  list(TRANSFORM layer_USES PREPEND ftune_)
  target_link_libraries(ftune_${name} PUBLIC ${layer_USES} PRIVATE ${layer_LINKS})
  ftune_warnings(ftune_${name})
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
