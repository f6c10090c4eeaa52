add_library(nd_common STATIC dtype.c parse.c shape.c status.c text.c utf8.c)
target_link_libraries(nd_common PUBLIC m)
