/* Files that are compiled into the daemon. */
#pragma once

/* Defines name as the text of a file beside the source, which CMakeLists.txt must name too. */
#define ND_EMBED(name, file)                                                                       \
    __asm__(".pushsection .rodata\n" #name ": .incbin \"" ND_EMBED_FOLDER "/" file                 \
            "\"\n.byte 0\n.popsection");                                                           \
    extern const char name[] __attribute__((visibility("hidden"))) /* NOLINT(*-macro-parentheses)  \
                                                                    */
