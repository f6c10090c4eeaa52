/* The rules for names that users choose. */
#pragma once

#include "common/status.h"

#define ND_MAX_LABEL 64
#define ND_MAX_TAG 32
#define ND_MAX_BUFFER_NAME 255
/* After a parameter's name, the buffer that a step takes its gradient from by default. */
#define ND_GRAD_SUFFIX ".grad"

/* A label names a client or an optimizer. what says so in the message. */
nd_status nd_check_label(const char *label, const char *what);
/* A run's name is a label that may also hold dots. */
nd_status nd_check_run_name(const char *name);
/* A tag tells a run's checkpoints of one step apart, and is a part of their files' names. */
nd_status nd_check_tag(const char *tag);
nd_status nd_check_buffer_name(const char *name);
/* Says why text cannot be shown on a line, or gives NULL if it can. */
const char *nd_text_fault(const char *text);

/* Whether they are equal, in a time that does not depend on where they differ. */
bool nd_same_secret(const char *a, const char *b, size_t length);

/* 16 random hexadecimal digits, for names that must not come round again after a restart. */
typedef struct {
    char text[17];
} nd_id;
nd_id nd_id_new(void);
