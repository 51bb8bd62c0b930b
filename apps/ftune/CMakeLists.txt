add_executable(ftune main.cpp examples.cpp)
target_link_libraries(ftune PRIVATE ftune_stages CLI11::CLI11)
target_compile_definitions(ftune PRIVATE FTUNE_VERSION="${PROJECT_VERSION}")
target_compile_options(ftune PRIVATE -O1)  # CLI11 is slow to optimise, and runs once.
ftune_warnings(ftune)
set_target_properties(ftune PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
