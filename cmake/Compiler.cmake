# Language level, warnings and sanitizers, for every C target.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON) # libnumd is shared and holds common/ and proto_json/
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE ND_VERSION="${PROJECT_VERSION}")

set(c_options -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
              -Wno-missing-field-initializers)
if(NUMD_WERROR)
  list(APPEND c_options -Werror)
endif()
if(NUMD_SANITIZE)
  list(APPEND c_options -g -fsanitize=${NUMD_SANITIZE} -fno-sanitize-recover=all
                        -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${NUMD_SANITIZE})
endif()
if(NUMD_FUZZ)
  # Instrumented loops are not vectorized, whatever their pragmas ask.
  list(APPEND c_options -fsanitize=fuzzer-no-link -Wno-pass-failed)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")
