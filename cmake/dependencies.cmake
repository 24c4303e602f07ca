# Each dependency is the system's package if there is one, and a pinned download otherwise.
include(FetchContent)

find_package(Threads REQUIRED)

FetchContent_Declare(fmt
  GIT_REPOSITORY https://github.com/fmtlib/fmt.git GIT_TAG 9.1.0 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS 9)
FetchContent_MakeAvailable(fmt)

if(TILEWRIGHT_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.14.0 GIT_SHALLOW ON
    FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
endif()

if(TILEWRIGHT_TESTS OR TILEWRIGHT_COMMAND)
  FetchContent_Declare(nlohmann_json
    GIT_REPOSITORY https://github.com/nlohmann/json.git GIT_TAG v3.11.2 GIT_SHALLOW ON
    FIND_PACKAGE_ARGS 3.11)
  FetchContent_MakeAvailable(nlohmann_json)
endif()

if(TILEWRIGHT_COMMAND)
  FetchContent_Declare(CLI11
    GIT_REPOSITORY https://github.com/CLIUtils/CLI11.git GIT_TAG v2.1.2 GIT_SHALLOW ON
    FIND_PACKAGE_ARGS 2.1)
  FetchContent_MakeAvailable(CLI11)

  # An installed or a carried command can rely on no system library.
  find_path(SQLITE_HEADERS sqlite3.h)
  find_library(SQLITE_ARCHIVE libsqlite3.a)
  if(SQLITE_HEADERS AND SQLITE_ARCHIVE)
    add_library(tilewright_sqlite INTERFACE)
    target_include_directories(tilewright_sqlite SYSTEM INTERFACE "${SQLITE_HEADERS}")
    target_link_libraries(tilewright_sqlite INTERFACE "${SQLITE_ARCHIVE}")
  else()
    enable_language(C)
    FetchContent_Declare(sqlite URL https://www.sqlite.org/2022/sqlite-amalgamation-3400100.zip)
    FetchContent_MakeAvailable(sqlite)
    add_library(tilewright_sqlite STATIC "${sqlite_SOURCE_DIR}/sqlite3.c")
    target_include_directories(tilewright_sqlite SYSTEM PUBLIC "${sqlite_SOURCE_DIR}")
  endif()
endif()

if(TILEWRIGHT_PYTHON)
  if(NOT SKBUILD AND NOT Python_EXECUTABLE AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
    set(Python_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python" CACHE FILEPATH "")
  endif()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
endif()
