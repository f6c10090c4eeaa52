/* Tells a file's format, and reads those that are also wire formats. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "clients/cli/files/market.h"
#include "clients/cli/files/source.h"
#include "clients/cli/files/table.h"
#include "proto_json/json_tensor.h"
#include "proto_json/unicode.h"

/* The kind of the path's first length bytes. */
static nd_file_kind kind_of(const char *path, size_t length)
{
    static const char *const extensions[] = {
        [ND_FILE_NPY] = ".npy",   [ND_FILE_SAFETENSORS] = ".safetensors",
        [ND_FILE_JSON] = ".json", [ND_FILE_MARKET] = ".mtx",
        [ND_FILE_CSV] = ".csv",   [ND_FILE_TSV] = ".tsv",
        [ND_FILE_TEXT] = ".txt",  [ND_FILE_NPZ] = ".npz",
        [ND_FILE_GZIP] = ".gz"};
    const nd_span extension = {memrchr(path, '.', length), path + length};
    for (size_t kind = ND_FILE_NPY; extension.start && kind < ND_COUNT(extensions); kind++)
        if (nd_span_is_one_of(extension, (const char *const[]){extensions[kind], NULL}))
            return (nd_file_kind)kind;
    return ND_FILE_UNKNOWN;
}

nd_file_kind nd_file_kind_of(const char *path)
{
    return kind_of(path, strlen(path));
}

/* Reads the source to its end, from the chunk that it holds. *out must be empty. Unless it is
 * NULL, *program gets what a safetensors file has under the metadata key "numd". */
static nd_status read_binary(nd_source *source, nd_format format, nd_tensor_list *out,
                             nd_text *program)
{
    nd_text *chunk = &source->bytes;
    nd_list_filler filler = {.list = out};
    const nd_decoder_options options = {.format = format,
                                        .length = source->length,
                                        .limits = ND_DEFAULT_WIRE_LIMITS,
                                        .sink = nd_list_filler_sink(&filler)};
    nd_decoder *decoder;
    nd_status st = nd_decoder_open(&options, &decoder);
    while (!st.code && chunk->length) {
        st = nd_decoder_feed(decoder, chunk->data, chunk->length);
        chunk->length = 0;
        if (!st.code) st = nd_source_read(source);
    }
    if (!st.code) st = nd_decoder_finish(decoder);
    if (!st.code && program) {
        const cJSON *json = cJSON_GetObjectItemCaseSensitive(filler.metadata, "numd");
        if (json) nd_text_print(program, "%s", json->valuestring); /* metadata holds only strings */
    }
    nd_decoder_close(decoder);
    if (st.code || out->count == 0 || !out->items[0].column_major) return st;
    out->items[0].column_major = false;
    return nd_tensor_from_column_major(&out->items[0].tensor);
}

static nd_status read_array(nd_source *member, const char *name, nd_tensor_list *out)
{
    if (nd_tensor_list_find(out, name)) return nd_fail(ND_BAD_REQUEST, "two arrays have this name");
    nd_tensor_list array = {0};
    nd_status st = nd_source_read(member);
    if (!st.code) st = read_binary(member, ND_FORMAT_NPY, &array, NULL);
    if (!st.code) st = nd_tensor_list_add(out, name, nd_tensor_list_remove(&array, array.items));
    nd_tensor_list_clear(&array);
    return st;
}

/* Reads the arrays that are named only, or all of them if that is NULL. */
static nd_status read_arrays(const nd_text *zip, const char *only, nd_tensor_list *out)
{
    nd_source member;
    nd_status st = nd_source_open_zip(zip, &member);
    for (const char *path; !st.code && !(st = nd_source_next(&member, &path)).code && path;) {
        char *name = strndup(path, strlen(path) - ND_MIN(strlen(path), strlen(".npy")));
        if (!name) {
            st = nd_no_host_memory();
        } else if (nd_file_kind_of(path) != ND_FILE_NPY) {
            st = nd_fail(ND_BAD_REQUEST,
                         "this zip archive is not .npz, since it holds \"%.100s\"; save a "
                         "spreadsheet as .csv, and tensors as .npy or .safetensors",
                         path);
        } else if (!only || !strcmp(name, only)) {
            st = read_array(&member, name, out);
            if (st.code == ND_BAD_ARGUMENT && !strcmp(name, "format"))
                st =
                    nd_fail(ND_BAD_ARGUMENT, "this seems to be a sparse matrix of SciPy's; save it "
                                             "with scipy.io.mmwrite");
            else
                nd_status_locate(&st, "array \"%.100s\"%s", name,
                                 st.code == ND_BAD_ARGUMENT && !only
                                     ? " (FILE:NAME reads another without it)"
                                     : "");
        }
        free(name);
    }
    nd_source_close(&member);
    return st;
}

/* An .npz file often holds labels beside its numbers, so an array that is not wanted is not read.
 */
static nd_status read_npz(nd_source *source, const char *wanted, nd_tensor_list *out)
{
    ND_TRY(nd_source_read_rest(source));
    if (wanted) ND_TRY(read_arrays(&source->bytes, wanted, out));
    return out->count ? nd_ok() : read_arrays(&source->bytes, NULL, out);
}

static nd_status append_bytes(void *context, const void *bytes, size_t length)
{
    char **at = context;
    *at = mempcpy(*at, bytes, length);
    return nd_ok();
}

static nd_status add_json_tensor(const cJSON *node, const char *name, nd_tensor_list *out)
{
    nd_json_tensor found;
    ND_TRY(nd_json_tensor_describe(node, ND_F64, &found));
    if (found.buffer)
        return nd_fail(ND_BAD_REQUEST, "this names the buffer \"%s\", and holds no data",
                       found.buffer);
    numd_tensor tensor = nd_tensor_of(&found.spec);
    if (numd_tensor_alloc(&tensor)) return nd_no_host_memory();
    ND_TRY(nd_tensor_list_add(out, name, tensor));
    return nd_json_tensor_read(&found, append_bytes, &tensor.data);
}

/* One tensor, or an object of them. */
static nd_status read_json(nd_text *text, nd_tensor_list *out)
{
    nd_json json;
    nd_status st = nd_json_parse(text, ND_DEFAULT_WIRE_LIMITS, &json);
    if (st.code) return st;
    const cJSON *root = json.root;
    if (!cJSON_IsObject(root) || cJSON_GetObjectItemCaseSensitive(root, "data") ||
        cJSON_GetObjectItemCaseSensitive(root, "dtype")) {
        st = add_json_tensor(root, "", out);
    } else {
        for (const cJSON *item = root->child; item && !st.code; item = item->next) {
            st = add_json_tensor(item, item->string, out);
            nd_status_locate(&st, "%s", item->string);
        }
    }
    nd_json_free(&json);
    return st;
}

static nd_status check_is_text(nd_text *text)
{
    const nd_status st = nd_text_to_utf8(text);
    if (st.code == ND_OUT_OF_MEMORY) return st;
    if (st.code || strlen(text->data) != text->length)
        return nd_fail(ND_BAD_REQUEST,
                       "this is not .npy, .npz, safetensors, or text in UTF-8 or UTF-16");
    return nd_ok();
}

/* From 2^53 on, f64 may have rounded an integer that the text spelt out. */
static nd_status check_exact(const numd_tensor *matrix)
{
    const double *values = matrix->data;
    for (int64_t i = 0; i < matrix->shape[0] * matrix->shape[1]; i++)
        if (isfinite(values[i]) && fabs(values[i]) >= 0x1p53)
            return nd_fail(ND_BAD_ARGUMENT,
                           "the file is read as f64, which may have rounded %.17g; save integers "
                           "of this size as .npy or .safetensors",
                           values[i]);
    return nd_ok();
}

static nd_status read_text(nd_source *source, nd_file_kind kind, const nd_read_options *options,
                           nd_tensor_list *out)
{
    nd_text *text = &source->bytes;
    ND_TRY(nd_source_read_rest(source));
    ND_TRY(check_is_text(text));
    const char opener = text->data[strspn(text->data, " \t\r\n")];
    if (kind == ND_FILE_JSON || (kind == ND_FILE_UNKNOWN && (opener == '[' || opener == '{')))
        return read_json(text, out);

    ND_TRY(nd_tensor_list_add(out, "", (numd_tensor){0}));
    numd_tensor *matrix = &out->items[0].tensor;
    const nd_span span = {text->data, text->data + text->length};
    const bool market = kind == ND_FILE_MARKET || nd_market_recognize(span);
    ND_TRY(market ? nd_market_read(span, options, matrix) : nd_table_read(span, options, matrix));
    return options->integers ? check_exact(matrix) : nd_ok();
}

/* Text can have a brace where safetensors does, but not the zeros of a header's length. */
static bool starts_safetensors(const nd_text *head)
{
    return nd_format_sniff(head->data, head->length) == ND_FORMAT_SAFETENSORS &&
           !memcmp(head->data + 5, "\0\0", 3);
}

static nd_status read_source(nd_source *source, nd_file_kind kind, const nd_read_options *options,
                             nd_tensor_list *out)
{
    const nd_text *head = &source->bytes;
    ND_TRY(nd_source_read(source));
    if (!head->length) return nd_fail(ND_BAD_REQUEST, "the file is empty");
    const nd_format format = nd_format_sniff(head->data, head->length);
    if (format == ND_FORMAT_NPY || starts_safetensors(head))
        return read_binary(source, format, out, NULL);
    if (kind == ND_FILE_NPZ || !strncmp(head->data, "PK\3\4", 4))
        return read_npz(source, options->wanted, out);
    if (head->length > 262 && !memcmp(head->data + 257, "ustar", 5) &&
        strlen(head->data) < head->length)
        return nd_fail(ND_BAD_REQUEST, "this is a tar archive; unpack it with tar -xf first");
    if (kind == ND_FILE_NPY) return read_binary(source, ND_FORMAT_NPY, out, NULL);
    if (kind == ND_FILE_SAFETENSORS) return read_binary(source, ND_FORMAT_SAFETENSORS, out, NULL);
    return read_text(source, kind, options, out);
}

nd_status nd_file_read(const char *path, const nd_read_options *options, nd_tensor_list *out)
{
    nd_file_kind kind = nd_file_kind_of(path);
    if (kind == ND_FILE_GZIP) kind = kind_of(path, strlen(path) - strlen(".gz"));
    nd_source source;
    nd_status st = nd_source_open(path, &source);
    if (!st.code) st = read_source(&source, kind, options, out);
    nd_source_close(&source);
    return st;
}

static nd_status read_program(nd_source *source, nd_text *json, nd_tensor_list *inputs)
{
    ND_TRY(nd_source_read(source));
    if (!source->bytes.length) return nd_fail(ND_BAD_REQUEST, "the file is empty");
    if (starts_safetensors(&source->bytes)) {
        ND_TRY(read_binary(source, ND_FORMAT_SAFETENSORS, inputs, json));
        if (json->length || json->failed) return nd_text_status(json);
        return nd_fail(ND_BAD_REQUEST, "the file has no program under the metadata key \"numd\"");
    }
    ND_TRY(nd_source_read_rest(source));
    const nd_status st = check_is_text(&source->bytes);
    if (st.code == ND_BAD_REQUEST)
        return nd_fail(ND_BAD_REQUEST, "a program is JSON or safetensors, and this is neither; an "
                                       "input is given as NAME=FILE");
    *json = source->bytes;
    source->bytes = (nd_text){0};
    return st;
}

nd_status nd_file_read_program(const char *path, nd_text *json, nd_tensor_list *inputs)
{
    nd_source source;
    nd_status st = nd_source_open(path, &source);
    if (!st.code) st = read_program(&source, json, inputs);
    nd_source_close(&source);
    return st;
}
