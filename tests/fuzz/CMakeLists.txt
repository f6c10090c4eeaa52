# With NUMD_FUZZ each target is a program, and a test that runs it briefly from a fixed seed.
# Without, it is only compiled, so that every build and the linters keep it in step with the code.
function(numd_fuzzer name runs)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LIBRARIES;WRAP;SEEDS")
  set(target fuzz_${name})
  if(NOT NUMD_FUZZ)
    add_library(${target} OBJECT ${name}.c)
    target_link_libraries(${target} PRIVATE ${arg_LIBRARIES})
    return()
  endif()
  add_executable(${target} ${name}.c ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES})
  list(TRANSFORM arg_WRAP PREPEND LINKER:--wrap=)
  target_link_options(${target} PRIVATE -fsanitize=fuzzer ${arg_WRAP})
  add_dependencies(fuzzers ${target})

  # libFuzzer adds to the first folder, so the test starts by emptying it.
  set(found ${CMAKE_CURRENT_BINARY_DIR}/found/${name})
  add_test(NAME ${target}
           COMMAND sh -c "rm -rf \"$1\" && mkdir -p \"$1\" && exec \"$0\" \"$@\""
                   $<TARGET_FILE:${target}> ${found} ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name}
                   ${arg_SEEDS} -seed=1 -runs=${runs} -max_len=4096 -timeout=60 -verbosity=0)
endfunction()

add_custom_target(fuzzers)

set(checkpoint checkpoint.c dequantize.c layers.c quantize.c rewrite.c ../progress.c)
list(TRANSFORM checkpoint PREPEND ${PROJECT_SOURCE_DIR}/clients/cli/checkpoint/)

numd_fuzzer(wire 20000 LIBRARIES numctl_files)
numd_fuzzer(files 20000 SOURCES ${checkpoint} LIBRARIES numctl_files
            WRAP fsync nd_rewrite_run numd_tensor_alloc)
numd_fuzzer(words 10000 SOURCES ${PROJECT_SOURCE_DIR}/server/settings.c LIBRARIES nd_http)
numd_fuzzer(definitions 20000 LIBRARIES nd_http)
numd_fuzzer(states 5000 LIBRARIES nd_http SEEDS ${PROJECT_SOURCE_DIR}/tests/fixtures/format1)
numd_fuzzer(checkpoints 5000 LIBRARIES nd_http)
