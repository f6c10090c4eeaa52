#include <inttypes.h>
#include <stdlib.h>

#include "clients/c/draft.h"
#include "clients/cli/files/files.h"
#include "clients/cli/progress.h"
#include "proto_json/number.h"

#define CHUNK_BYTES (256 * ND_KIB)

static void print_element(FILE *out, const nd_encoder_tensor *tensor, int64_t i, char after)
{
    char text[ND_NUMBER_CAPACITY];
    const nd_dtype dtype = tensor->spec.dtype == ND_BOOL ? ND_U8 : tensor->spec.dtype;
    const size_t length = nd_number_print(dtype, tensor->handle, i, text);
    text[length] = after;
    fwrite_unlocked(text, 1, length + 1, out);
}

/* A vector is a column. */
static int64_t column_count(const nd_shape *shape)
{
    return shape->rank < 2 ? 1 : shape->dims[shape->rank - 1];
}

/* In quotes where it would otherwise be split, or be taken for a comment. */
static void print_label(FILE *out, const char *label, char after)
{
    const bool quoted = !*label || strpbrk(label, ",;|\t \"") || strchr("#%/'", *label);
    if (quoted) fputc('"', out);
    for (; *label; label++) {
        if (*label == '"') fputc('"', out);
        fputc(*label, out);
    }
    fprintf(out, "%s%c", quoted ? "\"" : "", after);
}

void nd_tensor_print(FILE *out, const nd_encoder_tensor *tensor, char separator,
                     const nd_labels *labels)
{
    const nd_labels given = labels ? *labels : (nd_labels){0};
    if (given.rows.count && given.columns.count) print_label(out, "", separator);
    for (size_t i = 0; i < given.columns.count; i++)
        print_label(out, given.columns.names[i], i + 1 < given.columns.count ? separator : '\n');

    const nd_shape *shape = &tensor->spec.shape;
    const int64_t count = nd_shape_count(shape), columns = column_count(shape);
    const int64_t per_matrix = shape->rank > 2 ? columns * shape->dims[shape->rank - 2] : count;
    for (int64_t i = 0; i < count && !ferror_unlocked(out); i++) {
        if (i > 0 && i % per_matrix == 0) fputc('\n', out);
        if (given.rows.count && i % columns == 0)
            print_label(out, given.rows.names[i / columns], separator);
        print_element(out, tensor, i, (i + 1) % columns ? separator : '\n');
    }
}

static void print_market(FILE *out, const nd_encoder_tensor *tensor)
{
    const nd_shape *shape = &tensor->spec.shape;
    const int64_t rows = shape->rank ? shape->dims[0] : 1, columns = column_count(shape);
    fprintf(out, "%%%%MatrixMarket matrix array %s general\n%" PRId64 " %" PRId64 "\n",
            nd_dtype_is_float(tensor->spec.dtype) ? "real" : "integer", rows, columns);
    for (int64_t i = 0; i < rows * columns && !ferror_unlocked(out); i++)
        print_element(out, tensor, i % rows * columns + i / rows, '\n');
}

static void plan_json(nd_encoder *encoder, const nd_encoder_tensor *tensors, size_t count)
{
    const bool named = count != 1;
    if (named) nd_encoder_print(encoder, "{");
    for (size_t i = 0; i < count; i++) {
        if (i) nd_encoder_print(encoder, ",\n ");
        if (named) nd_encoder_quote(encoder, tensors[i].name);
        if (named) nd_encoder_print(encoder, ": ");
        nd_encoder_add_tensor(encoder, ND_FORMAT_JSON, &tensors[i]);
    }
    nd_encoder_print(encoder, named ? "}\n" : "\n");
}

static nd_status print_encoded(FILE *out, nd_file_kind kind, const nd_encoder_tensor *tensors,
                               size_t count)
{
    nd_encoder *encoder;
    ND_TRY(nd_encoder_open(nd_memory_source(), &encoder));
    if (kind == ND_FILE_JSON) plan_json(encoder, tensors, count);
    if (kind == ND_FILE_NPY) nd_encoder_add_tensor(encoder, ND_FORMAT_NPY, tensors);
    if (kind == ND_FILE_SAFETENSORS) nd_encoder_add_safetensors(encoder, tensors, count, NULL);

    char *chunk = malloc(CHUNK_BYTES);
    nd_status st = chunk ? nd_encoder_status(encoder) : nd_no_host_memory();
    for (size_t length = CHUNK_BYTES; !st.code && length == CHUNK_BYTES && !ferror(out);) {
        st = nd_encoder_read(encoder, chunk, CHUNK_BYTES, &length);
        if (!st.code) fwrite(chunk, 1, length, out);
    }
    free(chunk);
    nd_encoder_close(encoder);
    return st;
}

static nd_status print_file(FILE *out, nd_file_kind kind, const nd_encoder_tensor *tensors,
                            size_t count, const nd_labels *labels)
{
    if (nd_file_holds_several(kind)) return print_encoded(out, kind, tensors, count);
    if (count == 0) return nd_fail(ND_BAD_ARGUMENT, "there is no tensor to write");
    if (kind == ND_FILE_NPY && tensors->spec.dtype == ND_BF16)
        return nd_fail(ND_BAD_ARGUMENT, ".npy has no bf16; write .safetensors, or say --dtype f32");
    if (kind == ND_FILE_NPY) return print_encoded(out, kind, tensors, 1);
    if (tensors->spec.shape.rank > 2)
        return nd_fail(ND_BAD_ARGUMENT,
                       "this format holds one matrix, not shape %s; write .npy, .safetensors or "
                       ".json",
                       nd_shape_show(&tensors->spec.shape).text);
    if (kind == ND_FILE_MARKET)
        print_market(out, tensors);
    else
        nd_tensor_print(out, tensors,
                        kind == ND_FILE_CSV   ? ','
                        : kind == ND_FILE_TSV ? '\t'
                                              : ' ',
                        labels);
    return nd_ok();
}

nd_status nd_file_write(const char *path, const nd_encoder_tensor *tensors, size_t count,
                        const nd_labels *labels)
{
    nd_draft draft;
    ND_TRY(nd_draft_open(path, &draft));
    nd_progress_guard(draft.path);
    nd_status st = print_file(draft.file, nd_file_kind_of(path), tensors, count, labels);
    if (st.code)
        nd_draft_discard(&draft);
    else
        st = nd_draft_commit(&draft);
    nd_progress_end();
    return st;
}
