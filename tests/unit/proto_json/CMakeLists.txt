add_library(proto_fixtures STATIC fixtures.c)
target_link_libraries(proto_fixtures PUBLIC nd_proto PkgConfig::CMOCKA)

foreach(subject format number json json_tensor npy safetensors encoder properties triangles)
  numd_test(proto_${subject} SOURCES ${subject}_test.c LIBRARIES proto_fixtures)
endforeach()
