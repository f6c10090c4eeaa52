#include "server/optim/setting.h"

#include <float.h>

#include "kernels/optim/tensor.h"
#include "kernels/sparse/sparse.h"

static const char *const state_names[] = {[ND_STATE_FP32] = "fp32",
                                          [ND_STATE_BLOCKWISE8] = "blockwise8",
                                          [ND_STATE_STATIC8] = "static8",
                                          NULL};
static const char *const dtype_names[] = {[ND_CHOSE_F32] = "f32", [ND_CHOSE_BF16] = "bf16", NULL};

// clang-format off
const nd_argument nd_setting_arguments[ND_SETTING_COUNT + 1] = {
    [ND_SET_STATE] = {"state", ND_ARGUMENT_CHOICE, .choices = state_names,
                      .doc = "how running averages are kept"},
    [ND_SET_MASTER] = {"master", ND_ARGUMENT_BOOL,
                       .doc = "keep an f32 copy of each 16-bit parameter"},
    [ND_SET_PAGED] = {"paged", ND_ARGUMENT_BOOL, .doc = "keep the state in pinned host memory"},
    [ND_SET_MIN_8BIT_SIZE] = {"min_8bit_size", ND_ARGUMENT_INTEGER, .max = 0x1p63,
                              .doc = "a parameter with fewer elements keeps fp32 state"},
    /* The bytes of an m by m matrix can be counted, so it is the quota that refuses them. */
    [ND_SET_M] = {"m", ND_ARGUMENT_INTEGER, .min = 1, .max = 0x1p28,
                  .doc = "how many gradients the window holds"},
    [ND_SET_DENSITY] = {"density", ND_ARGUMENT_REAL, .min = FLT_MIN, .max = 1,
                        .doc = "the share of a gradient that enters the window"},
    [ND_SET_TOPK_BLOCK] = {"topk_block", ND_ARGUMENT_INTEGER, .min = 1, .max = ND_MAX_TOPK_BLOCK,
                           .doc = "that share is chosen in each block of so many elements"},
    [ND_SET_QUANT_BLOCK] = {"quant_block", ND_ARGUMENT_INTEGER, .min = 1, .max = 0x1p40,
                            .doc = "so many four-bit codes of the error share a range"},
    [ND_SET_STATE_DTYPE] = {"state_dtype", ND_ARGUMENT_CHOICE, .choices = dtype_names,
                            .doc = "of the window's values and of the error"},
    [ND_SET_WORKERS] = {"workers", ND_ARGUMENT_INTEGER, .min = 1, .max = ND_MAX_WORKERS,
                        .doc = "each step averages the gradients of so many processes"},
    [ND_SET_TIMEOUT] = {"timeout", ND_ARGUMENT_REAL, .min = 1e-3, .max = 1e6,
                        .doc = "seconds that a step waits for its workers, from the first"},
};
// clang-format on

bool nd_setting_equal(nd_argument_kind kind, const nd_scalar *a, const nd_scalar *b)
{
    switch (kind) {
    case ND_ARGUMENT_BOOL: return a->flag == b->flag;
    case ND_ARGUMENT_INTEGER: return a->integer == b->integer;
    case ND_ARGUMENT_REAL: return a->real == b->real;
    case ND_ARGUMENT_REALS:
        for (int i = 0; i < a->list.count; i++)
            if (a->list.reals[i] != b->list.reals[i]) return false;
        return a->list.count == b->list.count;
    default: return a->choice == b->choice;
    }
}

static bool shapes_state(const nd_scalar *values, int id)
{
    if (id == ND_SET_MIN_8BIT_SIZE) return values[ND_SET_STATE].choice != ND_STATE_FP32;
    return values[id].given && id != ND_SET_PAGED && id != ND_SET_TIMEOUT;
}

nd_status nd_settings_check_fit(const nd_scalar *kept, const nd_scalar *wanted)
{
    for (int id = 0; id < ND_SETTING_COUNT; id++) {
        const nd_argument *setting = &nd_setting_arguments[id];
        if (!shapes_state(kept, id) || nd_setting_equal(setting->kind, &kept[id], &wanted[id]))
            continue;
        nd_text values = {0};
        nd_argument_print(setting, &kept[id], &values);
        nd_text_print(&values, ", not ");
        nd_argument_print(setting, &wanted[id], &values);
        const nd_status st = nd_fail(ND_CONFLICT, "its %s is %s", setting->name,
                                     values.failed ? "another" : values.data);
        nd_text_free(&values);
        return st;
    }
    return nd_ok();
}

void nd_setting_print(const nd_argument *setting, const nd_scalar *value, nd_text *out)
{
    if (!value->given) return;
    nd_text_item(out, "\"%s\": ", setting->name);
    nd_argument_print(setting, value, out);
}
