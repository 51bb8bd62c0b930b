# With FTUNE_UNITY, a layer's sources are compiled in groups, which takes half the time from scratch.
if(FTUNE_UNITY)
  # GCC would otherwise spend an eighth of its time collecting garbage.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:--param=ggc-min-heapsize=1048576>)
  # A group takes up to 2 GiB, and a laptop may have more cores than that allows.
  cmake_host_system_information(RESULT mebibytes QUERY TOTAL_PHYSICAL_MEMORY)
  math(EXPR groups_at_once "(${mebibytes} + 2047) / 2048")
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS groups=${groups_at_once})
endif()

# Each edit configures the build again, since it may change which sources can share a group.
function(ftune_group_sources target)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/unity_groups.py)
  execute_process(COMMAND ${FTUNE_PYTHON} ${script} ${CMAKE_CURRENT_SOURCE_DIR} ${ARGN}
                  OUTPUT_VARIABLE groups COMMAND_ERROR_IS_FATAL ANY)
  foreach(source group IN ZIP_LISTS ARGN groups)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script} ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                        JOB_POOL_COMPILE groups)
endfunction()
