# Sets the variable `out` to the architectures that a toolkit of that version builds for by default.
#
# Machine code also runs on later cards of the same major version, so 80 serves Ampere and Ada, and
# 100 and 120 serve Blackwell. Jetson boards need their own, and exist only with Arm processors.
# Any later card compiles Hopper's PTX at first start; no kernel uses a newer instruction.
function(numd_default_architectures version processor out)
  set(architectures 80-real 90)
  if(version VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  if(processor STREQUAL "aarch64")
    list(APPEND architectures 87-real) # Orin
    if(version VERSION_GREATER_EQUAL 13.0)
      list(APPEND architectures 110-real) # Thor
    elseif(version VERSION_GREATER_EQUAL 12.8)
      list(APPEND architectures 101-real) # Thor, by its earlier number
    endif()
  endif()
  list(SORT architectures COMPARE NATURAL)
  set(${out} ${architectures} PARENT_SCOPE)
endfunction()
