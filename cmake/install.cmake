# What a wheel holds; or else the package that `find_package(tilewright)` finds.
if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION tilewright)
  install(TARGETS tilewright_command RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package "${CMAKE_INSTALL_LIBDIR}/cmake/tilewright")

install(TARGETS tilewright EXPORT targets FILE_SET HEADERS)
install(EXPORT targets NAMESPACE tilewright:: DESTINATION "${package}" FILE tilewright-targets.cmake)
if(TILEWRIGHT_COMMAND)
  install(TARGETS tilewright_command)
endif()

file(CONFIGURE OUTPUT tilewright-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
if(NOT "@compiled_fmt@" STREQUAL "")
  find_dependency(fmt @fmt_VERSION@)
endif()
include("${CMAKE_CURRENT_LIST_DIR}/tilewright-targets.cmake")
]])
write_basic_package_version_file(tilewright-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/tilewright-config.cmake"
  "${PROJECT_BINARY_DIR}/tilewright-config-version.cmake" DESTINATION "${package}")
