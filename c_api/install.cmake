# The library as a system package: the header, a CMake package and a pkg-config file.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set_target_properties(stagewire PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
install(TARGETS stagewire EXPORT stagewire INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES c_api/stagewire.h TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/stagewire)
install(EXPORT stagewire NAMESPACE stagewire:: FILE stagewireConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(stagewireConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/stagewireConfigVersion.cmake DESTINATION ${package_dir})

# Relative, so that the file is right under any --prefix.
file(RELATIVE_PATH pkgconfig_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(c_api/stagewire.pc.in stagewire.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/stagewire.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
