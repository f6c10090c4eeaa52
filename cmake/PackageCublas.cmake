# Runs during `cpack`. dpkg-shlibdeps passes over a library whose package does not describe it, so
# this asks who owns cuBLAS. A toolkit that no package owns cannot be depended on.
execute_process(COMMAND dpkg-query --search ${CPACK_NUMD_CUBLAS} OUTPUT_VARIABLE owner ERROR_QUIET)
if(owner MATCHES "^([^:, ]+):")
  string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", ${CMAKE_MATCH_1}")
else()
  message(WARNING "No package owns ${CPACK_NUMD_CUBLAS}, so the .deb cannot depend on it. "
                  "Its numd starts only where cuBLAS is installed.")
endif()
