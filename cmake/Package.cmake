# `cpack` makes one .deb of everything that Install.cmake installs.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The numd contributors")
set(CPACK_PACKAGE_DESCRIPTION
    "Serves batched Cholesky factorization, optimizer steps and quantization.
Holds the daemon, numctl, the C client library and a systemd unit.")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)

# Staging by DESTDIR lets the unit name /usr/bin rather than the staging folder.
set(CPACK_SET_DESTDIR ON)
set(CPACK_INSTALL_PREFIX /usr)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS passwd) # for postinst's useradd
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA postinst prerm postrm triggers)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${PROJECT_SOURCE_DIR}/packaging/debian/)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

if(NUMD_HAVE_CUDA)
  file(REAL_PATH ${CUDA_cublas_LIBRARY} CPACK_NUMD_CUBLAS)
  set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/PackageCublas.cmake)
endif()

include(CPack)
