# One layout for `cmake --install` and for wheels. It has no absolute path, so it can be moved.
#
#   bin/ftune              the launcher, which finds PyTorch
#   libexec/ftune/         the programs, and the libraries that have no static build
#   share/ftune/licenses/  the notices of other people's code in those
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
  set_target_properties(ftune-parquet PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS ftune-parquet DESTINATION ${programs})
  install(FILES ${arrow_libraries} DESTINATION ${programs})
endif()

foreach(link ${utf8proc_LIBRARY} ${ggml_LIBRARY} ${jpeg_turbo_LIBRARY} ${png_LIBRARY} ${webp_LIBRARY})
  file(REAL_PATH ${link} library)
  if(library MATCHES "/(lib[^/]+\\.so\\.[0-9]+)[^/]*$")
    install(FILES ${library} DESTINATION ${programs} RENAME ${CMAKE_MATCH_1})
  endif()
endforeach()

set(notices ${prefix}share/ftune/licenses)
install(FILES LICENSE DESTINATION ${notices}/ftune)
install(DIRECTORY ${ggml_INCLUDE_DIR}/../share/licenses/ DESTINATION ${notices} OPTIONAL
        PATTERN catch2 EXCLUDE PATTERN pcre2* EXCLUDE)  # PCRE2's only refer to the file below.
install(FILES ${pcre2_INCLUDE_DIR}/../share/doc/pcre2/LICENCE.md DESTINATION ${notices}/pcre2 OPTIONAL)
install(FILES ${jpeg_turbo_INCLUDE_DIR}/../share/doc/libjpeg-turbo/README.ijg
        DESTINATION ${notices}/libjpeg-turbo OPTIONAL)
foreach(package IN LISTS torch_root arrow_root)
  cmake_path(GET package FILENAME name)
  file(GLOB files ${package}-*.dist-info/licenses/LICENSE* ${package}-*.dist-info/licenses/NOTICE*)
  install(FILES ${files} DESTINATION ${notices}/${name})
endforeach()

file(CONFIGURE OUTPUT built_for.json
     CONTENT "{\"torch\": \"${FTUNE_TORCH_VERSION}\", \"cuda\": \"${CMAKE_CUDA_COMPILER_VERSION}\"}\n")
install(FILES ${PROJECT_BINARY_DIR}/built_for.json DESTINATION ${programs})
install(DIRECTORY recipes DESTINATION ${prefix}share/ftune USE_SOURCE_PERMISSIONS
        PATTERN __pycache__ EXCLUDE)
