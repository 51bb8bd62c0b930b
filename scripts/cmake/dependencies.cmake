# The system's libraries.
find_package(CURL)
find_package(OpenSSL 3 COMPONENTS Crypto)
find_package(ZLIB)
if(NOT (CURL_FOUND AND OpenSSL_FOUND AND ZLIB_FOUND))
  message(FATAL_ERROR "ftune needs the headers of libcurl, OpenSSL 3 and zlib. On Debian or Ubuntu:"
                      "\n  apt install libcurl4-openssl-dev libssl-dev zlib1g-dev")
endif()
find_package(Threads REQUIRED)

# The small libraries. They are linked statically where a static build exists, so that the
# program can be carried to a host that has only PyTorch.
find_package(CLI11 2.4 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

function(ftune_import name header)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  add_library(deps::${name} INTERFACE IMPORTED)
  target_include_directories(deps::${name} INTERFACE ${${name}_INCLUDE_DIR})
  if(ARGN)
    # Folder by folder, so that no static build of the system's meets another release's headers.
    find_library(${name}_LIBRARY NAMES ${ARGN} NAMES_PER_DIR REQUIRED)
    target_link_libraries(deps::${name} INTERFACE ${${name}_LIBRARY})
  endif()
endfunction()

ftune_import(fmt fmt/format.h)  # Compiled once, in lib/support/format.cpp.
ftune_import(spdlog spdlog/spdlog.h)
ftune_import(pcre2 pcre2.h libpcre2-8.a pcre2-8)
ftune_import(utf8proc utf8proc.h libutf8proc.a utf8proc)
ftune_import(ggml gguf.h ggml-base)  # Its quantizers and its file format; none of its back ends.
ftune_import(yaml yaml-cpp/yaml.h libyaml-cpp.a yaml-cpp)
ftune_import(jpeg_turbo jpeglib.h libjpeg.a jpeg)
ftune_import(png png.h libpng16.a png16)
ftune_import(webp webp/decode.h libwebpdecoder.a webpdecoder)
target_link_libraries(deps::png INTERFACE ZLIB::ZLIB)
target_compile_definitions(deps::spdlog INTERFACE SPDLOG_FMT_EXTERNAL)
target_compile_definitions(deps::pcre2 INTERFACE PCRE2_CODE_UNIT_WIDTH=8)

# Sets `result` to the folder of FTUNE_PYTHON's `package`, unless the cache's `setting` names another.
find_program(FTUNE_PYTHON python3 REQUIRED DOC "A Python that has PyTorch")
function(ftune_package_folder result package setting)
  set(${setting} "" CACHE PATH "The folder of the ${package} package, if not FTUNE_PYTHON's")
  set(folder ${${setting}})
  if(NOT folder)
    execute_process(
      COMMAND ${FTUNE_PYTHON} -c
              "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

include(scripts/cmake/arrow.cmake)
