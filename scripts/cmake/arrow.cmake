# Builds ftune-parquet, through which ftune reads Parquet, if FTUNE_PYTHON has the pyarrow wheel.
# Its Apache Arrow needs nothing but the system's C++ library.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS scripts/pins/python-build.txt)
ftune_package_folder(arrow_root pyarrow FTUNE_PYARROW)
if(NOT EXISTS "${arrow_root}/include/parquet")
  message(STATUS "No pyarrow, so this build won't read Parquet")
  return()
endif()

file(GLOB arrow_libraries CONFIGURE_DEPENDS
     ${arrow_root}/libarrow.so.* ${arrow_root}/libparquet.so.*)
add_executable(ftune-parquet apps/ftune-parquet/main.cpp)
target_include_directories(ftune-parquet SYSTEM PRIVATE ${arrow_root}/include)
target_link_libraries(ftune-parquet PRIVATE ${arrow_libraries} nlohmann_json::nlohmann_json)
cmake_language(DEFER CALL ftune_warnings ftune-parquet)
cmake_language(DEFER CALL add_dependencies ftune_data ftune-parquet)
