# For a build that pip started: it links against the PyTorch that the user has, which pip hides from
# builds, and gets the small libraries as scripts/build does.
unset(ENV{PYTHONPATH})
unset(ENV{PYTHONNOUSERSITE})
if(DEFINED ENV{FTUNE_PYTHON})
  set(FTUNE_PYTHON $ENV{FTUNE_PYTHON})
else()
  set(FTUNE_PYTHON ${Python_EXECUTABLE})
endif()

execute_process(COMMAND bash ${PROJECT_SOURCE_DIR}/scripts/setup libraries
                OUTPUT_VARIABLE libraries OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
list(PREPEND CMAKE_PREFIX_PATH ${libraries})
