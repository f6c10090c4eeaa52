add_library(nd_proto STATIC
  bulk.c decimal.c decoder.c encoder.c format.c inference.c json.c json_print.c json_string.c
  json_tensor.c json_values.c json_writer.c npy.c number.c numeral.c safetensors.c
  scanner.c triangles.c unicode.c widen.c)
target_link_libraries(nd_proto PUBLIC nd_common PkgConfig::CJSON)
