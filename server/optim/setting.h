/* What is set for a whole optimizer, and never for a group or a step. */
#pragma once

#include "server/engine/argument.h"

typedef enum {
    ND_SET_STATE, /* its choice is an nd_state_kind */
    ND_SET_MASTER,
    ND_SET_PAGED,
    ND_SET_MIN_8BIT_SIZE,
    ND_SET_M,
    ND_SET_DENSITY,
    ND_SET_TOPK_BLOCK,
    ND_SET_QUANT_BLOCK,
    ND_SET_STATE_DTYPE,
    ND_SET_WORKERS,
    ND_SET_TIMEOUT,
    ND_SETTING_COUNT
} nd_setting_id;

enum { ND_MAX_WORKERS = 1024 };

/* The choices of state_dtype. */
enum { ND_CHOSE_F32, ND_CHOSE_BF16 };

/* Ends with a row that has no name. */
extern const nd_argument nd_setting_arguments[ND_SETTING_COUNT + 1];

/* These two serve hyperparameters too. The second adds a JSON member if the value is given. */
bool nd_setting_equal(nd_argument_kind kind, const nd_scalar *a, const nd_scalar *b);
void nd_setting_print(const nd_argument *setting, const nd_scalar *value, nd_text *out);

/* conflict unless state kept under the one list of an algorithm's settings would fit the other. */
nd_status nd_settings_check_fit(const nd_scalar *kept, const nd_scalar *wanted);
