/* Makes a pruner, for a request or from a snapshot: its settings, and where its window goes. */
#include <inttypes.h>

#include "kernels/common/gemm.h"
#include "server/prune/pruner.h"

enum { SIZE, M, BLOCK, DAMP, GRAD_TOPK, COMPENSATED, PAGED, WORKSPACE, TTL };

#define MOST_PRUNERS 1024

/* Within these bounds no product of sizes overflows, and a panel's sides fit an int. */
#define MOST_GRADIENTS (1 << 24)
#define LEAST_WORKSPACE (64 * ND_KIB)
#define MOST_WORKSPACE (4 * ND_GIB)

/* What pruning takes for each f32 weight: itself, four outputs and its correction. */
#define PRUNING_BYTES 21

/* The default follows the quota's limit and not what is free, so that results do not depend on
 * load. A card needs hundreds of blocks at a time to be busy; the CPU needs a few for each core. */
static int64_t default_workspace(const nd_scratch *scratch)
{
    const uint64_t ample = scratch->device->backend == ND_BACKEND_CPU ? 128 * ND_MIB : ND_GIB;
    const uint64_t share = scratch->client->heap.account.limit / 8;
    return (int64_t)ND_MAX(ND_MIN(share, ample), LEAST_WORKSPACE);
}

static nd_status read_settings(const nd_scratch *scratch, const nd_scalar *given, nd_pruner *draft)
{
    const nd_pruner_settings s = draft->settings = (nd_pruner_settings){
        .size = given[SIZE].integer,
        .m = given[M].integer,
        .block = given[BLOCK].integer,
        .grad_topk = given[GRAD_TOPK].integer,
        .damp = given[DAMP].real,
        .compensated = given[COMPENSATED].flag,
        .workspace = given[WORKSPACE].given ? given[WORKSPACE].integer : default_workspace(scratch),
        .ttl = given[TTL].real,
    };
    nd_gradients *window = &draft->window;
    *window = (nd_gradients){s.size, s.m, ND_MIN(s.block, s.size)};
    ND_TRY(nd_check_work("the Gram products, of size * m * min(m, block),",
                         (double)s.size * (double)s.m * (double)ND_MIN(s.m, window->block)));
    if (!s.grad_topk) return nd_ok();
    if (window->block > ND_MAX_TOPK_BLOCK)
        return nd_fail(ND_BAD_ARGUMENT, "with grad_topk, block is at most %d, not %" PRId64,
                       ND_MAX_TOPK_BLOCK, s.block);
    window->pattern = nd_pattern_of_count(s.size, (int)window->block, s.grad_topk);
    return nd_ok();
}

static nd_status take_mask(nd_value *mask, int64_t size, nd_scratch *scratch, nd_pruner *draft)
{
    ND_TRY(nd_pruner_check_size("mask", &mask->tensor.spec, size));
    ND_TRY(nd_value_convert(mask, "mask", ND_BOOL, scratch));
    ND_TRY(nd_value_own(mask, scratch));
    draft->mask = mask->tensor.block;
    return nd_ok();
}

/* Whether so many more resident bytes would leave the quota enough to prune with. */
static bool leaves_room(const nd_scratch *scratch, const nd_pruner_settings *s, uint64_t bytes)
{
    const uint64_t needed = bytes + s->workspace + PRUNING_BYTES * s->size +
                            nd_gemm_workspace(scratch->device, ND_GEMM_SUBTRACT);
    return needed <= nd_account_room(&scratch->client->heap.account);
}

static uint64_t count_entries(const nd_gradients *window)
{
    return window->m * nd_gradient_width(window);
}

/* The window of the pruner that is being replaced serves again, so that starting anew does not take
 * room for two. Nothing writes it while that pruner might still stay. */
static bool can_reuse(const nd_pruner *old, const nd_gradients *window, nd_placement placement)
{
    return old && old->values->placement == placement &&
           count_entries(&old->window) == count_entries(window) &&
           !old->indices == !window->pattern.kept;
}

static nd_status take_memory(nd_scratch *scratch, const nd_pruner *old, nd_placement placement,
                             nd_pruner *draft)
{
    if (can_reuse(old, &draft->window, placement)) {
        draft->values = old->values;
        draft->indices = old->indices;
        return nd_ok();
    }
    const uint64_t entries = count_entries(&draft->window);
    ND_TRY(nd_scratch_place(scratch, entries * sizeof(float), placement, &draft->values));
    if (!draft->window.pattern.kept) return nd_ok();
    return nd_scratch_place(scratch, entries * sizeof(uint16_t), placement, &draft->indices);
}

/* Does all that defining a pruner takes except for its mask, which the draft has already if there
 * is one. arguments are the op's, and old is the pruner to be replaced, or NULL. */
static nd_status make_draft(nd_scratch *scratch, const nd_scalar *arguments, const nd_pruner *old,
                            nd_pruner *draft)
{
    ND_TRY(read_settings(scratch, arguments, draft));
    nd_gradients *window = &draft->window;
    const nd_scalar paged = arguments[PAGED];
    const uint64_t entry_bytes = sizeof(float) + (window->pattern.kept ? sizeof(uint16_t) : 0);
    const uint64_t more =
        can_reuse(old, window, ND_RESIDENT) ? 0 : count_entries(window) * entry_bytes;
    const bool resident = paged.given ? !paged.flag : leaves_room(scratch, &draft->settings, more);
    nd_status st = take_memory(scratch, old, resident ? ND_RESIDENT : ND_PAGED, draft);
    /* The card may be fuller than the accounts know. */
    if (st.code && resident && !paged.given) st = take_memory(scratch, old, ND_PAGED, draft);
    nd_status_locate(&st, "the window of gradients, which a smaller m or grad_topk would shrink");
    if (st.code) return st;

    draft->settings.paged = draft->values->placement == ND_PAGED;
    window->values = draft->values->data;
    if (draft->indices) window->indices = draft->indices->data;
    return st;
}

static nd_status define(nd_frame *frame)
{
    nd_scratch *scratch = frame->scratch;
    nd_client *client = scratch->client;
    nd_pruner draft = {0}, *pruner;
    frame->report->created = nd_pruner_enter(frame, &pruner).code == ND_NOT_FOUND;
    if (frame->report->created && client->resources.counts[ND_PRUNERS] >= MOST_PRUNERS)
        return nd_fail(ND_TOO_LARGE, "a client may have %d pruners; delete one", MOST_PRUNERS);

    if (nd_is_given(frame, 0))
        ND_TRY(take_mask(&frame->inputs[0], frame->arguments[SIZE].integer, scratch, &draft));
    ND_TRY(make_draft(scratch, frame->arguments, pruner, &draft));
    ND_TRY(nd_stream_wait(scratch->stream));
    ND_TRY(nd_pruner_attach(client, frame->subject, &draft));
    ND_TRY(nd_pruner_find(client, frame->subject, &pruner));
    nd_pruner_print(pruner, &frame->report->json);
    return nd_ok();
}

// clang-format off
const nd_op nd_pruner_define_op = {
    .doc = "Creates a pruner, or replaces it with an empty one.",
    .inputs = (const nd_port[]){{"mask", "0 where a weight is gone", .optional = true}, {0}},
    .arguments = (const nd_argument[]){
        [SIZE] = {"size", ND_ARGUMENT_INTEGER, .min = 1, .max = ND_MOST_WORK,
                  .doc = "how many weights there are", .absence = ND_REQUIRED},
        [M] = {"m", ND_ARGUMENT_INTEGER, .min = 1, .max = MOST_GRADIENTS,
               .doc = "how many gradients will come", .absence = ND_REQUIRED},
        [BLOCK] = {"block", ND_ARGUMENT_INTEGER, {.integer = 128}, .min = 1, .max = INFINITY},
        [DAMP] = {ND_DAMP_ROW},
        [GRAD_TOPK] = {"grad_topk", ND_ARGUMENT_INTEGER, .max = INFINITY},
        [COMPENSATED] = {"compensated", ND_ARGUMENT_BOOL, {.flag = true}},
        [PAGED] = {"paged", ND_ARGUMENT_BOOL, .absence = ND_INFERRED},
        [WORKSPACE] = {"workspace", ND_ARGUMENT_INTEGER, .min = LEAST_WORKSPACE,
                       .max = MOST_WORKSPACE, .absence = ND_INFERRED},
        [TTL] = {ND_PRUNER_TTL_ROW, .absence = ND_INFERRED},
        {0}},
    .outputs = (const nd_port[]){{0}},
    .enqueue = define,
};
// clang-format on

/* ---- From a snapshot ---- */

static nd_status read_member(const cJSON *json, const nd_argument *argument, nd_scalar *out)
{
    const cJSON *member = nd_json_member(json, argument->name);
    *out = argument->fallback;
    if (member) ND_TRY(nd_argument_from_json(argument, member, out));
    if (out->given || argument->absence != ND_REQUIRED) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "its definition lacks %s", argument->name);
}

static nd_status restore(nd_scratch *scratch, const char *name, const cJSON *json)
{
    const nd_argument *rows = nd_pruner_define_op.arguments;
    nd_scalar arguments[ND_MAX_ARGUMENTS] = {0}, masked, gradients;
    for (int i = 0; rows[i].name; i++)
        ND_TRY(read_member(json, &rows[i], &arguments[i]));
    nd_pruner draft = {0};
    ND_TRY(make_draft(scratch, arguments, NULL, &draft));

    const nd_argument count = {"gradients", ND_ARGUMENT_INTEGER, .max = (double)draft.window.m,
                               .absence = ND_REQUIRED};
    ND_TRY(read_member(json, &count, &gradients));
    draft.gradients = gradients.integer;
    ND_TRY(read_member(json, &(nd_argument){"masked", ND_ARGUMENT_BOOL}, &masked));
    if (masked.flag) ND_TRY(nd_scratch_block(scratch, draft.window.size, &draft.mask));
    return nd_pruner_attach(scratch->client, name, &draft);
}

nd_status nd_pruner_restore(nd_client *client, const char *name, const char *text)
{
    nd_json json;
    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_parse_json_text(text, NULL, &json);
    if (!st.code) st = restore(&scratch, name, json.root);
    nd_json_free(&json);
    return nd_scratch_end(&scratch, st);
}
