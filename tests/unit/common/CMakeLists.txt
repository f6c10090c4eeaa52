foreach(name element parse shape status text)
  numd_test(common_${name} SOURCES ${name}.c)
endforeach()
