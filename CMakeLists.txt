cmake_minimum_required(VERSION 3.25)
project(tilewright VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(TILEWRIGHT_TESTS "Build the C++ tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(TILEWRIGHT_PYTHON "Build the Python extension module" OFF)
option(TILEWRIGHT_COMMAND "Build the `tilewright` command" ON)
set(TILEWRIGHT_MODULE_DIR "${PROJECT_SOURCE_DIR}/python/tilewright" CACHE PATH
  "Where the Python extension module is written")

include(cmake/dependencies.cmake)
string(REGEX MATCH "-fsanitize" sanitized "${CMAKE_CXX_FLAGS}")

# What every target that sees the library's private headers is compiled with. Host arithmetic is
# never fused, since the simulator and constant folding must round as the kernel says.
add_library(tilewright_private INTERFACE)
target_include_directories(tilewright_private INTERFACE src)
target_compile_options(tilewright_private INTERFACE
  -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
# Where g++ 12 pairs two roundings of a double to a float and back, it drops them both.
target_compile_options(tilewright_private INTERFACE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-slp-vectorize>)
if(SKBUILD OR CMAKE_CROSSCOMPILING OR NOT fmt_FOUND)
  # These can rely on no system library. Elsewhere the compiled fmt saves seconds on every file.
  target_link_libraries(tilewright_private INTERFACE fmt::fmt-header-only)
else()
  set(compiled_fmt fmt::fmt)
  target_link_libraries(tilewright_private INTERFACE fmt::fmt)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(bench|cli)/[^/]*$")
# Every kernel test runs on the simulator, whose loops over lanes need the vectoriser.
if(NOT sanitized)
  file(GLOB simulator CONFIGURE_DEPENDS src/sim/*.cpp)
  set_source_files_properties(${simulator} PROPERTIES COMPILE_OPTIONS "-O2;-ftree-vectorize")
endif()
add_library(tilewright STATIC ${sources})
add_library(tilewright::tilewright ALIAS tilewright)
file(GLOB headers CONFIGURE_DEPENDS include/tilewright/*.h)
target_sources(tilewright PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${headers})
target_compile_features(tilewright PUBLIC cxx_std_20)
target_link_libraries(tilewright PRIVATE
  $<BUILD_INTERFACE:tilewright_private> ${compiled_fmt} Threads::Threads ${CMAKE_DL_LIBS})

if(TILEWRIGHT_COMMAND)
  file(GLOB bench CONFIGURE_DEPENDS src/bench/*.cpp)
  add_library(tilewright_bench STATIC ${bench})
  target_compile_definitions(tilewright_bench PUBLIC TILEWRIGHT_VERSION="${PROJECT_VERSION}")
  target_link_libraries(tilewright_bench
    PUBLIC tilewright tilewright_private nlohmann_json::nlohmann_json PRIVATE tilewright_sqlite)

  file(GLOB cli CONFIGURE_DEPENDS src/cli/*.cpp)
  add_executable(tilewright_command ${cli})
  set_target_properties(tilewright_command PROPERTIES OUTPUT_NAME tilewright)
  target_link_libraries(tilewright_command PRIVATE tilewright_bench CLI11::CLI11)
endif()

if(TILEWRIGHT_PRECOMPILE AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  include(cmake/precompiled.cmake)
  precompile_standard_headers(tilewright tilewright_bench)
endif()

file(GLOB bindings CONFIGURE_DEPENDS python/bindings/*.cpp)
if(TILEWRIGHT_PYTHON AND bindings)
  nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
  target_link_libraries(_core PRIVATE tilewright tilewright_private)
  if(NOT SKBUILD)
    set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${TILEWRIGHT_MODULE_DIR}")
  endif()
endif()

include(cmake/install.cmake)

if(TILEWRIGHT_TESTS)
  enable_testing()
  find_library(PCRE2_LIBRARY pcre2-8)
  if(TILEWRIGHT_COMMAND AND PCRE2_LIBRARY)
    add_subdirectory(examples/generate)
  endif()

  file(GLOB_RECURSE tests CONFIGURE_DEPENDS tests/cpp/*.cpp)
  if(NOT TILEWRIGHT_COMMAND)
    list(FILTER tests EXCLUDE REGEX "/bench_[a-z_]*\\.cpp$")
  endif()
  if(NOT TARGET llama)
    list(FILTER tests EXCLUDE REGEX "/generate_test\\.cpp$")
  endif()
  if(tests)
    add_executable(tilewright_tests ${tests})
    target_include_directories(tilewright_tests PRIVATE tests/cpp examples)
    # Relative, so that the program also runs in a checkout on another machine.
    target_compile_definitions(tilewright_tests PRIVATE TILEWRIGHT_TEST_DATA="tests/data")
    target_link_libraries(tilewright_tests PRIVATE
      tilewright tilewright_private GTest::gtest_main nlohmann_json::nlohmann_json
      $<TARGET_NAME_IF_EXISTS:tilewright_bench> $<TARGET_NAME_IF_EXISTS:llama>)
    # Checking every operator takes as long as the rest, so the two run side by side.
    if(TILEWRIGHT_COMMAND)
      set(the_rest --gtest_filter=-Checks.*)
      add_test(NAME tilewright_checks COMMAND tilewright_tests --gtest_filter=Checks.*
        WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
    endif()
    add_test(NAME tilewright_tests COMMAND tilewright_tests ${the_rest}
      WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  endif()

  file(GLOB fuzzer CONFIGURE_DEPENDS tests/fuzz/*.cpp)
  if(fuzzer)
    add_executable(tilewright_fuzz ${fuzzer})
    target_include_directories(tilewright_fuzz PRIVATE tests/fuzz)
    target_link_libraries(tilewright_fuzz PRIVATE tilewright tilewright_private)
    set(on_cpu --target cpu --expressions 0 --layouts 0 --programs 20)
    if(sanitized)
      set(slice --programs 12 --expressions 1000 --layouts 10 --jobs 2)
      list(APPEND on_cpu --programs 3 --jobs 2)
    endif()
    add_test(NAME tilewright_fuzz COMMAND tilewright_fuzz ${slice})
    add_test(NAME tilewright_fuzz_cpu COMMAND tilewright_fuzz ${on_cpu})
  endif()

  if(TILEWRIGHT_COMMAND)
    add_test(NAME tilewright_bench COMMAND sh -c [[
      out=$(mktemp -d) && trap 'rm -r "$out"' EXIT &&
      "$0" bench "$1" --target cpu --protocol graph --out "$out" && "$0" report "$out" -o "$out/page.html"]]
      $<TARGET_FILE:tilewright_command> "${PROJECT_SOURCE_DIR}/examples/cases.json")
  endif()

  # An example checks its own result, so each is a test too.
  file(GLOB examples CONFIGURE_DEPENDS examples/*.cpp)
  foreach(source IN LISTS examples)
    get_filename_component(name "${source}" NAME_WE)
    add_executable(example_${name} "${source}")
    target_link_libraries(example_${name} PRIVATE tilewright)
    add_test(NAME example_${name} COMMAND example_${name})
  endforeach()
endif()
