# One layout for `cmake --install` and for wheels. It has no absolute path, so it can be moved.
#
#   bin/ftune              the launcher, which finds PyTorch
#   libexec/ftune/         the programs, and the two libraries that have no static build
#   share/ftune/recipes/
set(scripts bin)
set(prefix "")
if(SKBUILD)
  set(scripts ${SKBUILD_SCRIPTS_DIR})
  set(prefix ${SKBUILD_DATA_DIR}/)
endif()
set(programs ${prefix}libexec/ftune)

install(PROGRAMS scripts/packaging/launcher.py DESTINATION ${scripts} RENAME ftune)
set_target_properties(ftune PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS ftune DESTINATION ${programs})
if(TARGET ftune-parquet)
  install(TARGETS ftune-parquet DESTINATION ${programs})
endif()

foreach(link ${utf8proc_LIBRARY} ${ggml_LIBRARY})
  file(REAL_PATH ${link} library)
  if(library MATCHES "/(lib[^/]+\\.so\\.[0-9]+)[^/]*$")
    install(FILES ${library} DESTINATION ${programs} RENAME ${CMAKE_MATCH_1})
  endif()
endforeach()

file(CONFIGURE OUTPUT built_for.json
     CONTENT "{\"torch\": \"${FTUNE_TORCH_VERSION}\", \"cuda\": \"${CMAKE_CUDA_COMPILER_VERSION}\"}\n")
install(FILES ${PROJECT_BINARY_DIR}/built_for.json DESTINATION ${programs})
install(DIRECTORY recipes DESTINATION ${prefix}share/ftune USE_SOURCE_PERMISSIONS
        PATTERN __pycache__ EXCLUDE)
