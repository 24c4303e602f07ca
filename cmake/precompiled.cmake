# Under sanitizers, reading the standard headers takes two fifths of clang's time, so they are
# precompiled. CMake's own way names the build folder in the result, and ccache could then share
# nothing between checkouts. This one keeps it beside the other caches, named by what it holds.
function(precompile_standard_headers)
  set(folder "$ENV{HOME}/.cache")
  if(DEFINED ENV{XDG_CACHE_HOME})
    set(folder "$ENV{XDG_CACHE_HOME}")
  endif()
  string(APPEND folder /tilewright-dev/precompiled)

  set(includes algorithm array cmath functional map memory optional set span string unordered_map
    variant vector)
  list(TRANSFORM includes REPLACE ".+" "#include <\\0>\n")
  string(JOIN "" text ${includes})
  string(MD5 name "${text}")
  set(header "${folder}/${name}.h")
  file(CONFIGURE OUTPUT "${header}" CONTENT "${text}")

  separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_FLAGS}")
  set(compile "${CMAKE_CXX_COMPILER}" ${flags} -std=c++20 -fPIC -fvisibility=hidden -ffp-contract=off
    -x c++-header "${header}")
  execute_process(COMMAND ${compile} -E OUTPUT_VARIABLE expanded COMMAND_ERROR_IS_FATAL ANY)
  string(MD5 name "${CMAKE_CXX_COMPILER_VERSION} ${compile} ${expanded}")
  set(precompiled "${folder}/${name}.pch")
  if(NOT EXISTS "${precompiled}")
    execute_process(COMMAND ${compile} -fpch-instantiate-templates -Xclang -fno-pch-timestamp
      -o "${precompiled}" COMMAND_ERROR_IS_FATAL ANY)
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${precompiled}")

  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE -include-pch "${precompiled}")
  endforeach()
endfunction()
