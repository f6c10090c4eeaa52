#include "server/http/view.h"

#include <inttypes.h>

#include "server/engine/argument.h"

/* Kernels count on every tensor being aligned as a block is. */
#define ALIGNMENT 256

bool nd_is_view(const cJSON *node)
{
    return nd_json_member(node, "buffer") && nd_json_member(node, "offset");
}

static nd_status read_member(const cJSON *view, const nd_argument *argument, nd_scalar *out)
{
    const cJSON *member = nd_json_member(view, argument->name);
    *out = (nd_scalar){0};
    if (member) ND_TRY(nd_argument_from_json(argument, member, out));
    if (out->given) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "a view of a buffer needs \"%s\"", argument->name);
}

nd_status nd_view_read(const cJSON *node, nd_operand *out)
{
    static const char *const keys[] = {"buffer", "offset", "dtype", "shape", NULL};
    for (const cJSON *member = node->child; member; member = member->next)
        ND_TRY(nd_check_listed(member->string, keys, "view key"));
    const char *name = cJSON_GetStringValue(nd_json_member(node, "buffer"));
    if (!name) return nd_fail(ND_BAD_ARGUMENT, "\"buffer\" must be a string");

    nd_scalar offset, dtype, shape;
    ND_TRY(
        read_member(node, &(nd_argument){"offset", ND_ARGUMENT_INTEGER, .max = 0x1p63}, &offset));
    ND_TRY(read_member(node, &(nd_argument){"dtype", ND_ARGUMENT_DTYPE}, &dtype));
    ND_TRY(read_member(node, &(nd_argument){"shape", ND_ARGUMENT_SHAPE}, &shape));
    if (offset.integer % ALIGNMENT)
        return nd_fail(ND_BAD_ARGUMENT, "offset must be a multiple of %d bytes, not %" PRId64,
                       ALIGNMENT, offset.integer);
    out->is_view = true;
    out->tensor = (nd_tensor){{dtype.dtype, shape.shape}, .offset = (uint64_t)offset.integer};
    return nd_operand_name_buffer(out, name);
}
