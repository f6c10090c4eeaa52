/* From a command's operands to pairs and tensors, and from tensors back to files. */
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "clients/cli/commands.h"

nd_status nd_check_pairs(const nd_invocation *run, int first)
{
    for (int i = first; i < run->operand_count; i++) {
        const char *pair = run->operands[i], *sign = strchr(pair, '=');
        if (!sign || sign == pair)
            return nd_fail(ND_BAD_REQUEST, "\"%.100s\" is not KEY=VALUE", pair);
    }
    return nd_ok();
}

nd_pair nd_pair_split(const char *operand)
{
    const int length = (int)strcspn(operand, "=");
    nd_pair pair = {.value = operand + length + 1};
    snprintf(pair.key, sizeof pair.key, "%.*s", length, operand);
    return pair;
}

typedef struct {
    char path[PATH_MAX];
    const char *tensor; /* or NULL */
} file_operand;

/* A colon after a known extension starts a tensor's name, unless a file has that very name. */
static file_operand split_operand(const char *operand)
{
    file_operand file = {0};
    snprintf(file.path, sizeof file.path, "%s", operand);
    if (access(operand, F_OK) == 0) return file;
    for (char *colon = file.path; (colon = strchr(colon, ':')); *colon++ = ':') {
        *colon = '\0';
        if (nd_file_kind_of(file.path) == ND_FILE_UNKNOWN) continue;
        file.tensor = operand + (colon - file.path) + 1;
        break;
    }
    return file;
}

bool nd_names_file(const char *operand)
{
    const file_operand file = split_operand(operand);
    if (!strcmp(operand, "-") || strchr(operand, '/') || nd_file_kind_of(file.path)) return true;
    /* Neither "fast" nor "0.5" changes its meaning because such a file exists. */
    return strchr(operand, '.') && operand[strspn(operand, "0123456789+-.eE")] &&
           access(operand, F_OK) == 0;
}

static nd_status refuse_choice(const nd_tensor_list *list, const char *name)
{
    nd_text names = {0};
    for (size_t i = 0; i < list->count && names.length < 200; i++)
        nd_text_print(&names, "%s%s", i ? ", " : "", list->items[i].name);
    const nd_status st =
        names.length
            ? nd_fail(ND_NOT_FOUND, "no tensor is named \"%.60s\"; pick one as FILE:NAME from %s%s",
                      name, names.data, names.length < 200 ? "" : ", ...")
            : nd_fail(ND_NOT_FOUND, "the file has no named tensors");
    nd_text_free(&names);
    return st;
}

/* Drops all but that tensor. */
static nd_status keep_only(nd_tensor_list *list, const char *name)
{
    nd_named_tensor *item = nd_tensor_list_find(list, name);
    if (!item) return refuse_choice(list, name);
    const numd_tensor tensor = nd_tensor_list_remove(list, item);
    nd_tensor_list_clear(list);
    return nd_tensor_list_add(list, "", tensor);
}

static void print_warnings(const char *path, const nd_text *warnings)
{
    for (size_t at = 0; at < warnings->length;) {
        const size_t length = strcspn(warnings->data + at, "\n");
        nd_warn("%s: %.*s", path, (int)length, warnings->data + at);
        at += length + 1;
    }
}

/* key, unless it is NULL, picks one of several tensors if the operand does not. */
static nd_status load(const nd_invocation *run, const char *operand, const char *key,
                      nd_read_options reading, nd_tensor_list *out)
{
    const file_operand file = split_operand(operand);
    nd_text warnings = {0};
    const nd_dtype dtype = run->options->dtype;
    reading.warnings = &warnings;
    reading.wanted = file.tensor ? file.tensor : key;
    reading.integers = dtype != ND_DTYPE_COUNT && !nd_dtype_is_float(dtype);
    nd_status st = nd_file_read(file.path, &reading, out);
    if (!st.code) st = nd_text_status(&warnings);
    if (!st.code) print_warnings(file.path, &warnings);
    nd_text_free(&warnings);

    if (!st.code && out->count == 0) st = nd_fail(ND_BAD_REQUEST, "the file holds no tensor");
    const char *name = file.tensor ? file.tensor : out->count > 1 ? key : NULL;
    if (!st.code && name) st = keep_only(out, name);
    for (size_t i = 0; !st.code && dtype != ND_DTYPE_COUNT && i < out->count; i++)
        st = nd_tensor_cast(&out->items[i].tensor, dtype);
    nd_status_locate(&st, "%s", file.path);
    return st;
}

nd_status nd_load_file(const nd_invocation *run, const char *operand, nd_read_options reading,
                       nd_tensor_list *out)
{
    return load(run, operand, NULL, reading, out);
}

nd_status nd_load_input(const nd_invocation *run, const char *operand, const char *key,
                        nd_read_options reading, numd_tensor *out)
{
    nd_tensor_list list = {0};
    const nd_status st = load(run, operand, key, reading, &list);
    *out = st.code ? (numd_tensor){0} : nd_tensor_list_remove(&list, list.items);
    nd_tensor_list_clear(&list);
    return st;
}

const char *nd_stored_output(const char *key)
{
    static const char prefix[] = "store.";
    return strncmp(key, prefix, strlen(prefix)) ? NULL : key + strlen(prefix);
}

bool nd_pair_is_file(const nd_pair *pair)
{
    return !nd_stored_output(pair->key) && *pair->value != '@' && nd_names_file(pair->value);
}

nd_status nd_add_pair(const nd_invocation *run, numd_call *call, const nd_pair *pair,
                      numd_tensor *input)
{
    const char *key = pair->key, *value = pair->value, *output = nd_stored_output(key);
    if (output) {
        numd_call_store(call, output, value);
    } else if (*value == '@') {
        numd_call_buffer(call, key, value + 1);
    } else if (nd_names_file(value)) {
        if (!input->data) ND_TRY(nd_load_input(run, value, key, run->options->reading, input));
        numd_call_tensor(call, key, input);
    } else {
        numd_call_text(call, key, value);
    }
    return nd_ok();
}

nd_status nd_deliver(const nd_invocation *run, const nd_encoder_tensor *tensors, size_t count,
                     const nd_labels *labels)
{
    const char *path = run->options->output;
    if (path) {
        nd_status st = nd_file_write(path, tensors, count, labels);
        nd_status_locate(&st, "cannot write %s", path);
        return st;
    }
    for (size_t i = 0; i < count; i++) {
        const nd_spec *spec = &tensors[i].spec;
        if (count > 1)
            printf("%s# %s: %s %s\n", i ? "\n" : "", tensors[i].name, nd_dtype_name(spec->dtype),
                   nd_shape_show(&spec->shape).text);
        nd_tensor_print(stdout, &tensors[i], ' ', i ? NULL : labels);
    }
    fflush(stdout); /* so that what follows on stderr does follow */
    return nd_ok();
}

nd_status nd_deliver_outputs(const nd_invocation *run, const numd_call *call,
                             const nd_labels *labels)
{
    size_t count = 0;
    while (numd_call_output_name(call, count))
        count++;
    nd_encoder_tensor *views = calloc(count + 1, sizeof *views);
    if (!views) return nd_no_host_memory();
    for (size_t i = 0; i < count; i++) {
        const char *name = numd_call_output_name(call, i);
        views[i] = nd_memory_tensor(name, numd_call_output(call, name));
    }
    const nd_status st = nd_deliver(run, views, count, labels);
    free(views);
    return st;
}
