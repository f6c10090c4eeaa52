/* Tells a file's format, and reads those that are also wire formats. */
#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "clients/cli/files/market.h"
#include "clients/cli/files/table.h"
#include "proto_json/json_tensor.h"
#include "proto_json/unicode.h"

#define CHUNK_BYTES (256 * ND_KIB)

nd_file_kind nd_file_kind_of(const char *path)
{
    static const char *const extensions[] = {
        [ND_FILE_NPY] = ".npy",   [ND_FILE_SAFETENSORS] = ".safetensors",
        [ND_FILE_JSON] = ".json", [ND_FILE_MARKET] = ".mtx",
        [ND_FILE_CSV] = ".csv",   [ND_FILE_TSV] = ".tsv",
        [ND_FILE_TEXT] = ".txt"};
    const char *dot = strrchr(path, '.');
    for (size_t kind = ND_FILE_NPY; dot && kind < ND_COUNT(extensions); kind++)
        if (!strcasecmp(dot, extensions[kind])) return (nd_file_kind)kind;
    return ND_FILE_UNKNOWN;
}

static nd_status append_chunk(FILE *file, nd_text *text)
{
    if (!nd_text_reserve(text, CHUNK_BYTES)) return nd_no_host_memory();
    text->length += fread(text->data + text->length, 1, CHUNK_BYTES, file);
    text->data[text->length] = '\0';
    return ferror(file) ? nd_fail(ND_BAD_REQUEST, "%s", strerror(errno)) : nd_ok();
}

/* chunk holds the file's first bytes. */
static nd_status read_binary(FILE *file, nd_text *chunk, nd_format format, nd_tensor_list *out)
{
    struct stat info;
    const bool sized = file != stdin && !fstat(fileno(file), &info) && S_ISREG(info.st_mode);
    nd_list_filler filler = {.list = out};
    const nd_decoder_options options = {.format = format,
                                        .length =
                                            sized ? (uint64_t)info.st_size : ND_UNKNOWN_LENGTH,
                                        .limits = ND_DEFAULT_WIRE_LIMITS,
                                        .sink = nd_list_filler_sink(&filler)};
    nd_decoder *decoder;
    nd_status st = nd_decoder_open(&options, &decoder);
    while (!st.code && chunk->length) {
        st = nd_decoder_feed(decoder, chunk->data, chunk->length);
        chunk->length = 0;
        if (!st.code) st = append_chunk(file, chunk);
    }
    if (!st.code) st = nd_decoder_finish(decoder);
    nd_decoder_close(decoder);
    if (st.code || out->count == 0 || !out->items[0].column_major) return st;
    out->items[0].column_major = false;
    return nd_tensor_from_column_major(&out->items[0].tensor);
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
    if (!strncmp(text->data, "PK\3\4", 4))
        return nd_fail(ND_BAD_REQUEST, "this is a zip archive, such as .xlsx or .npz; save the "
                                       "matrix as .csv or .npy");
    if (!strncmp(text->data, "\x1f\x8b", 2))
        return nd_fail(ND_BAD_REQUEST, "this is compressed; unpack it with gunzip first");
    const nd_status st = nd_text_to_utf8(text);
    if (st.code == ND_OUT_OF_MEMORY) return st;
    if (st.code || strlen(text->data) != text->length)
        return nd_fail(ND_BAD_REQUEST, "this is not .npy, safetensors, or text in UTF-8 or UTF-16");
    return nd_ok();
}

static nd_status read_text(FILE *file, nd_text *text, nd_file_kind kind,
                           const nd_read_options *options, nd_tensor_list *out)
{
    while (!feof(file))
        ND_TRY(append_chunk(file, text));
    ND_TRY(check_is_text(text));
    const char opener = text->data[strspn(text->data, " \t\r\n")];
    if (kind == ND_FILE_JSON || (kind == ND_FILE_UNKNOWN && (opener == '[' || opener == '{')))
        return read_json(text, out);

    ND_TRY(nd_tensor_list_add(out, "", (numd_tensor){0}));
    const nd_span span = {text->data, text->data + text->length};
    if (kind == ND_FILE_MARKET || nd_market_recognize(span))
        return nd_market_read(span, options, &out->items[0].tensor);
    return nd_table_read(span, options, &out->items[0].tensor);
}

static nd_status read_stream(FILE *file, nd_text *text, nd_file_kind kind,
                             const nd_read_options *options, nd_tensor_list *out)
{
    ND_TRY(append_chunk(file, text));
    if (!text->length) return nd_fail(ND_BAD_REQUEST, "the file is empty");
    const nd_format format = nd_format_sniff(text->data, text->length);
    /* Text can have a brace where safetensors does, but not the zeros of a header's length. */
    if (format == ND_FORMAT_NPY ||
        (format == ND_FORMAT_SAFETENSORS && !memcmp(text->data + 5, "\0\0", 3)))
        return read_binary(file, text, format, out);
    if (kind == ND_FILE_NPY) return read_binary(file, text, ND_FORMAT_NPY, out);
    if (kind == ND_FILE_SAFETENSORS) return read_binary(file, text, ND_FORMAT_SAFETENSORS, out);
    return read_text(file, text, kind, options, out);
}

nd_status nd_file_read(const char *path, const nd_read_options *options, nd_tensor_list *out)
{
    const bool named = strcmp(path, "-");
    FILE *file = named ? fopen(path, "rbe") : stdin;
    if (!file) return nd_fail(ND_NOT_FOUND, "%s", strerror(errno));
    nd_text text = {0};
    const nd_status st = read_stream(file, &text, nd_file_kind_of(path), options, out);
    nd_text_free(&text);
    if (named) fclose(file);
    return st;
}
