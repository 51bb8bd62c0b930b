# The system's libraries. A build that pip started can't install these, so it names them.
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
    find_library(${name}_LIBRARY NAMES ${ARGN} REQUIRED)
    target_link_libraries(deps::${name} INTERFACE ${${name}_LIBRARY})
  endif()
endfunction()

ftune_import(fmt fmt/format.h)  # Compiled once, in lib/support/format.cpp.
ftune_import(spdlog spdlog/spdlog.h)
ftune_import(pcre2 pcre2.h libpcre2-8.a pcre2-8)
ftune_import(utf8proc utf8proc.h libutf8proc.a utf8proc)
ftune_import(ggml gguf.h ggml-base)  # Its quantizers and its file format; none of its back ends.
ftune_import(yaml yaml-cpp/yaml.h libyaml-cpp.a yaml-cpp)
target_compile_definitions(deps::spdlog INTERFACE SPDLOG_FMT_EXTERNAL)
target_compile_definitions(deps::pcre2 INTERFACE PCRE2_CODE_UNIT_WIDTH=8)

include(scripts/cmake/arrow.cmake)
