# What `cmake --install` puts where. The component Runtime is the programs and the library alone.
include(CMakePackageConfigHelpers)

# The daemon goes on loading the OpenBLAS and cuBLAS that it was built with, wherever they are.
# As with numctl, one search path serves the build and the installed program.
set_target_properties(numd PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
if(NUMD_HAVE_CUDA)
  cmake_path(GET CUDA_cublas_LIBRARY PARENT_PATH cublas_folder)
  set_property(TARGET numd APPEND PROPERTY INSTALL_RPATH ${cublas_folder})
endif()

install(TARGETS numd numctl COMPONENT Runtime)
install(TARGETS libnumd EXPORT numd
        LIBRARY COMPONENT Runtime NAMELINK_COMPONENT Development
        PUBLIC_HEADER COMPONENT Development
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright COMPONENT Runtime)

# find_package(numd) gives numd::libnumd.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/numd)
install(EXPORT numd NAMESPACE numd:: FILE numd-config.cmake DESTINATION ${package_folder}
        COMPONENT Development)
write_basic_package_version_file(numd-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/numd-config-version.cmake DESTINATION ${package_folder}
        COMPONENT Development)

# numd.pc names folders by where it lies itself, since --prefix can still change.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(packaging/numd.pc.in numd.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/numd.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT Development)

# systemd looks under lib/, whatever the libraries' folder is called.
install(FILES packaging/numd.sysusers DESTINATION lib/sysusers.d RENAME numd.conf)
if(NUMD_HAVE_CUDA)
  set(service_backend cuda)
else()
  set(service_backend cpu)
endif()
configure_file(cmake/InstallGenerated.cmake.in InstallGenerated.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/InstallGenerated.cmake)
