/* put, get, ls, rm and status. */
#include <stdlib.h>

#include "clients/cli/commands.h"
#include "common/parse.h"

static bool ends_in(const char *name, const char *marks)
{
    return *name && strchr(marks, name[strlen(name) - 1]);
}

static nd_status put_under(const nd_invocation *run, const char *prefix,
                           const nd_named_tensor *item)
{
    nd_text name = {0};
    nd_text_print(&name, "%s%s%s", prefix, !*prefix || ends_in(prefix, "/.") ? "" : "/",
                  item->name);
    nd_status st = nd_text_status(&name);
    if (!st.code) st = nd_outcome(numd_put(run->client, name.data, &item->tensor));
    nd_text_free(&name);
    return st;
}

nd_status nd_command_put(const nd_invocation *run)
{
    const char *name = run->operands[0];
    nd_tensor_list file = {0};
    nd_status st = nd_load_file(run, run->operands[1], run->options->reading, &file);
    if (!st.code && file.count == 1 && !ends_in(name, "/")) {
        st = nd_outcome(numd_put(run->client, name, &file.items[0].tensor));
    } else {
        for (size_t i = 0; !st.code && i < file.count; i++) {
            st = put_under(run, name, &file.items[i]);
            nd_status_locate(&st, "stored %zu of %zu tensors, but not \"%s\"", i, file.count,
                             file.items[i].name);
        }
    }
    nd_tensor_list_clear(&file);
    return st;
}

typedef struct {
    nd_tensor_list buffers; /* without data, so far */
    nd_status st;
} listing;

static void note_buffer(void *context, const char *name, const numd_tensor *description)
{
    listing *found = context;
    if (!found->st.code) found->st = nd_tensor_list_add(&found->buffers, name, *description);
}

static nd_status list_buffers(const nd_invocation *run, const char *prefix, listing *found)
{
    ND_TRY(nd_outcome(numd_list(run->client, prefix, note_buffer, found)));
    return found->st;
}

/* The tensors are delivered under their names less the first stem bytes. */
static nd_status fetch_and_deliver(const nd_invocation *run, nd_tensor_list *buffers, size_t stem)
{
    nd_encoder_tensor *views = calloc(buffers->count, sizeof *views);
    nd_status st = views ? nd_ok() : nd_no_host_memory();
    for (size_t i = 0; !st.code && i < buffers->count; i++) {
        nd_named_tensor *item = &buffers->items[i];
        st = nd_outcome(numd_get(run->client, item->name, &item->tensor));
        if (!st.code && run->options->dtype != ND_DTYPE_COUNT)
            st = nd_tensor_cast(&item->tensor, run->options->dtype);
        views[i] = nd_memory_tensor(item->name + stem, &item->tensor);
    }
    if (!st.code) st = nd_deliver(run, views, buffers->count, NULL);
    free(views);
    return st;
}

nd_status nd_command_get(const nd_invocation *run)
{
    const char *name = run->operands[0], *output = run->options->output;
    const bool several = ends_in(name, "/");
    const nd_file_kind kind = output ? nd_file_kind_of(output) : ND_FILE_JSON;
    if (several && kind != ND_FILE_SAFETENSORS && kind != ND_FILE_JSON)
        return nd_fail(ND_BAD_ARGUMENT, "only .safetensors and .json hold several tensors");

    listing found = {0};
    nd_status st = several ? list_buffers(run, name, &found)
                           : nd_tensor_list_add(&found.buffers, name, (numd_tensor){0});
    if (!st.code && found.buffers.count == 0)
        st = nd_fail(ND_NOT_FOUND, "no buffer's name starts with \"%s\"", name);
    if (!st.code) st = fetch_and_deliver(run, &found.buffers, several ? strlen(name) : 0);
    nd_tensor_list_clear(&found.buffers);
    return st;
}

nd_status nd_command_list(const nd_invocation *run)
{
    listing found = {0};
    const nd_status st = list_buffers(run, run->operand_count ? run->operands[0] : NULL, &found);
    const nd_named_tensor *items = found.buffers.items;
    int name_width = 0, shape_width = 0;
    for (size_t i = 0; i < found.buffers.count; i++) {
        const nd_spec spec = nd_spec_of(&items[i].tensor);
        name_width = ND_MAX(name_width, (int)strlen(items[i].name));
        shape_width = ND_MAX(shape_width, (int)strlen(nd_shape_show(&spec.shape).text));
    }
    for (size_t i = 0; !st.code && i < found.buffers.count; i++) {
        const nd_spec spec = nd_spec_of(&items[i].tensor);
        printf("%-*s  %-4s  %-*s  %s\n", name_width, items[i].name, nd_dtype_name(spec.dtype),
               shape_width, nd_shape_show(&spec.shape).text,
               nd_size_show(nd_spec_bytes(&spec)).text);
    }
    nd_tensor_list_clear(&found.buffers);
    return st;
}

nd_status nd_command_remove(const nd_invocation *run)
{
    for (int i = 0; i < run->operand_count; i++)
        ND_TRY(nd_outcome(numd_delete(run->client, run->operands[i])));
    return nd_ok();
}

void nd_print_fact(void *context, const char *key, const char *value)
{
    (void)context;
    int64_t bytes = 0;
    printf("%-32s %s", key, value);
    const bool is_size =
        !strncmp(key, "memory_", 7) || !strcmp(key, "state_bytes") || !strcmp(key, "bytes");
    if (is_size && !nd_parse_integer(value, &bytes).code && bytes >= 1024)
        printf(" (%s)", nd_size_show(bytes).text);
    putchar('\n');
}

nd_status nd_command_status(const nd_invocation *run)
{
    return nd_outcome(numd_server_info(run->client, nd_print_fact, NULL));
}

nd_status nd_command_snapshot(const nd_invocation *run)
{
    return nd_outcome(numd_snapshot(run->client, nd_print_fact, NULL));
}
