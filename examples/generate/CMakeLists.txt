# It builds as part of Tilewright, or alone against an installed one.
cmake_minimum_required(VERSION 3.25)
project(generate LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tilewright REQUIRED)
  find_package(CLI11 REQUIRED)
endif()
find_path(PCRE2_HEADERS pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

add_library(llama STATIC bandwidth.cpp gguf.cpp llama.cpp tokenizer.cpp weights.cpp)
target_compile_definitions(llama PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
target_include_directories(llama SYSTEM PRIVATE "${PCRE2_HEADERS}")
target_link_libraries(llama PUBLIC tilewright::tilewright PRIVATE "${PCRE2_LIBRARY}")

add_executable(generate main.cpp)
target_link_libraries(generate PRIVATE llama CLI11::CLI11)
set_target_properties(generate PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
