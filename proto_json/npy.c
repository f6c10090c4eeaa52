#include "proto_json/npy.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/numeral.h"
#include "proto_json/scanner.h"
#include "proto_json/widen.h"

#define DATA_ALIGNMENT 64

/* A descr without its byte order. NumPy has no bf16. */
static const char *const type_codes[ND_DTYPE_COUNT] = {
    [ND_F64] = "f8", [ND_F32] = "f4", [ND_F16] = "f2", [ND_I64] = "i8",  [ND_I32] = "i4",
    [ND_I16] = "i2", [ND_I8] = "i1",  [ND_U8] = "u1",  [ND_BOOL] = "b1",
};

/* The first whose start matches applies. */
static const struct {
    const char *start, *kind, *remedy;
} unsupported[] = {
    {"c", "complex", "send the real and imaginary parts as float arrays"},
    {"O", "Python objects", "convert it with astype(float)"},
    {"V2", "opaque bytes, as bfloat16 is saved", "send bf16 as safetensors or raw bytes"},
    {"f", "extended precision", "convert it with astype('float64')"},
    {"", "not a plain number", "convert it to a float, integer or bool array"},
};

typedef struct {
    const char *start, *at; /* the text ends in a NUL */
    nd_wire_tensor *tensor;
    bool big_endian;
} dict_reader;

typedef struct {
    char text[32];
} short_string;

nd_status nd_npy_read_lead(const uint8_t lead[ND_NPY_LEAD_BYTES], size_t *length_bytes)
{
    if (!memcmp(lead, "PK\3\4", 4))
        return nd_fail(ND_BAD_REQUEST, "this is a zip archive such as .npz, not a .npy file; save "
                                       "one array with numpy.save");
    if (memcmp(lead, ND_NPY_MAGIC, ND_NPY_MAGIC_BYTES))
        return nd_fail(ND_BAD_REQUEST,
                       "this is not a .npy file: it does not start with \\x93NUMPY");
    const unsigned major = lead[ND_NPY_MAGIC_BYTES], minor = lead[ND_NPY_MAGIC_BYTES + 1];
    if (major < 1 || major > 3 || minor != 0)
        return nd_fail(ND_BAD_REQUEST, ".npy version %u.%u is unknown; use 1.0, 2.0 or 3.0", major,
                       minor);
    *length_bytes = major == 1 ? 2 : 4;
    return nd_ok();
}

static nd_status expected(const dict_reader *reader, const char *wanted)
{
    return nd_fail(ND_BAD_REQUEST, "expected %s at byte %td, found `%.20s`", wanted,
                   reader->at - reader->start, reader->at);
}

static bool take(dict_reader *reader, const char *token)
{
    reader->at = nd_skip_space(reader->at);
    if (strncmp(reader->at, token, strlen(token))) return false;
    reader->at += strlen(token);
    return true;
}

/* Cuts a long string short. Python 2 may have put a u before it. */
static nd_status read_string(dict_reader *reader, short_string *out)
{
    take(reader, "u");
    const char quote = *reader->at;
    const char *end = quote == '\'' || quote == '"' ? strchr(reader->at + 1, quote) : NULL;
    if (!end) return expected(reader, "a quoted string");
    *out = (short_string){0};
    memcpy(out->text, reader->at + 1, ND_MIN((size_t)(end - reader->at - 1), sizeof out->text - 1));
    reader->at = end + 1;
    return nd_ok();
}

static nd_status read_descr(dict_reader *reader)
{
    if (take(reader, "["))
        return nd_fail(ND_BAD_ARGUMENT, "a structured dtype is not supported; send each field as "
                                        "an array of its own");
    short_string descr;
    ND_TRY(read_string(reader, &descr));
    const char *code = descr.text + (strspn(descr.text, "<>|=") > 0);
    reader->big_endian = descr.text[0] == '>';
    for (nd_dtype dtype = 0; dtype < ND_DTYPE_COUNT; dtype++) {
        if (!type_codes[dtype] || strcmp(code, type_codes[dtype])) continue;
        reader->tensor->spec.dtype = dtype;
        return nd_ok();
    }
    if (!strcmp(code, "u2") || !strcmp(code, "u4") || !strcmp(code, "u8")) {
        reader->tensor->unsigned_size = (size_t)(code[1] - '0');
        reader->tensor->spec.dtype = nd_widened_dtype(reader->tensor->unsigned_size);
        return nd_ok();
    }
    size_t i = 0;
    while (strncmp(code, unsupported[i].start, strlen(unsupported[i].start)))
        i++;
    return nd_fail(ND_BAD_ARGUMENT, "dtype '%s' (%s) is not supported; %s", descr.text,
                   unsupported[i].kind, unsupported[i].remedy);
}

static nd_status read_order(dict_reader *reader)
{
    reader->tensor->column_major = take(reader, "True");
    if (reader->tensor->column_major || take(reader, "False")) return nd_ok();
    return expected(reader, "True or False");
}

static nd_status read_dimension(dict_reader *reader, nd_shape *shape)
{
    if (!nd_is_digit(*reader->at)) return expected(reader, "a dimension");
    char *end;
    errno = 0;
    const int64_t dim = strtoll(reader->at, &end, 10);
    if (errno) return nd_fail(ND_TOO_LARGE, "a dimension is too large to count");
    reader->at = end + (*end == 'L');
    return nd_shape_append(shape, dim);
}

static nd_status read_shape(dict_reader *reader)
{
    nd_shape *shape = &reader->tensor->spec.shape;
    if (!take(reader, "(")) return expected(reader, "a tuple");
    for (bool more = true; !take(reader, ")"); more = take(reader, ",")) {
        if (!more) return expected(reader, "`,` or `)`");
        ND_TRY(read_dimension(reader, shape));
    }
    return nd_shape_check(shape);
}

static const struct {
    const char *key;
    nd_status (*read)(dict_reader *reader);
} fields[] = {{"descr", read_descr}, {"fortran_order", read_order}, {"shape", read_shape}};

static nd_status read_field(dict_reader *reader, bool seen[ND_COUNT(fields)])
{
    short_string key;
    ND_TRY(read_string(reader, &key));
    if (!take(reader, ":")) return expected(reader, "`:`");
    for (size_t i = 0; i < ND_COUNT(fields); i++) {
        if (strcmp(key.text, fields[i].key)) continue;
        if (seen[i]) return nd_fail(ND_BAD_REQUEST, "duplicate key '%s'", key.text);
        seen[i] = true;
        return fields[i].read(reader);
    }
    return nd_fail(ND_BAD_REQUEST, "unknown key '%s'", key.text);
}

nd_status nd_npy_read_header(const nd_text *dict, nd_wire_tensor *tensor, bool *big_endian)
{
    *tensor = (nd_wire_tensor){0};
    dict_reader reader = {.start = dict->data, .at = dict->data, .tensor = tensor};
    bool seen[ND_COUNT(fields)] = {false};
    if (!take(&reader, "{")) return expected(&reader, "`{`");
    for (bool more = true; !take(&reader, "}"); more = take(&reader, ",")) {
        if (!more) return expected(&reader, "`,` or `}`");
        ND_TRY(read_field(&reader, seen));
    }
    reader.at = nd_skip_space(reader.at);
    if (reader.at != dict->data + dict->length) return expected(&reader, "only padding");
    for (size_t i = 0; i < ND_COUNT(fields); i++) {
        if (!seen[i]) return nd_fail(ND_BAD_REQUEST, "'%s' is missing", fields[i].key);
    }
    tensor->column_major &= tensor->spec.shape.rank > 1;
    *big_endian = reader.big_endian;
    return nd_ok();
}

nd_status nd_npy_write_header(nd_text *out, const nd_spec *spec)
{
    if (!type_codes[spec->dtype])
        return nd_fail(ND_NOT_ACCEPTABLE, ".npy cannot hold %s; ask for safetensors, raw or JSON",
                       nd_dtype_name(spec->dtype));
    const size_t start = out->length;
    uint16_t dict_length = 0;
    nd_text_append(out, ND_NPY_MAGIC "\1\0", ND_NPY_LEAD_BYTES);
    nd_text_append(out, &dict_length, sizeof dict_length);

    const nd_shape_text list = nd_shape_show(&spec->shape);
    nd_text_print(out, "{'descr': '%c%s', 'fortran_order': False, 'shape': (%.*s%s), }",
                  nd_dtype_size(spec->dtype) > 1 ? '<' : '|', type_codes[spec->dtype],
                  (int)strlen(list.text) - 2, list.text + 1, spec->shape.rank == 1 ? "," : "");
    nd_text_print(out, "%*s\n", (int)(-(out->length - start + 1) % DATA_ALIGNMENT), "");
    ND_TRY(nd_text_status(out));

    dict_length = (uint16_t)(out->length - start - ND_NPY_LEAD_BYTES - sizeof dict_length);
    memcpy(out->data + start + ND_NPY_LEAD_BYTES, &dict_length, sizeof dict_length);
    return nd_ok();
}
