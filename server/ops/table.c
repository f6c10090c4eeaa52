#include "server/ops/table.h"

#include <inttypes.h>
#include <string.h>

#include "kernels/cholesky/cholesky.h"
#include "kernels/common/gemm.h"
#include "kernels/int8/int8.h"
#include "server/core/log.h"
#include "server/ops/families.h"

/* In the order of the reference page, where the name is a heading. */
static const struct {
    const char *name;
    const nd_op *ops;
} families[] = {
    {"Linear algebra", nd_cholesky_ops}, {"Quantization", nd_blockwise_ops},
    {"Linear layers", nd_linear_ops},    {"Int8", nd_int8_ops},
    {"Sparse products", nd_spmm_ops},    {"Statistics", nd_stats_ops},
    {"Elementwise", nd_elementwise_ops}, {"Sparse rows", nd_sparse_ops},
    {"Four-bit ranges", nd_minmax4_ops}, {"The Fisher product", nd_fisher_ops},
};

nd_status nd_op_find(const char *name, const nd_op **out)
{
    nd_nearest nearest = {.wanted = name};
    for (size_t i = 0; i < ND_COUNT(families); i++) {
        for (const nd_op *op = families[i].ops; op->name; op++) {
            if (!strcmp(op->name, name)) {
                *out = op;
                return nd_ok();
            }
            nd_nearest_offer(&nearest, op->name);
        }
    }
    return nd_nearest_refuse(&nearest, ND_NOT_FOUND, "op");
}

static void describe_ports(const char *key, const nd_port *ports, nd_text *out)
{
    static const char *const structures[] = {
        [ND_SYMMETRIC_MATRICES] = "symmetric", [ND_TRIANGULAR_MATRICES] = "triangular"};
    nd_text_print(out, ", \"%s\": [", key);
    for (const nd_port *port = ports; port->name; port++) {
        nd_text_item(out, "{\"name\": \"%s\", \"optional\": %s", port->name,
                     port->optional ? "true" : "false");
        nd_text_member(out, "doc", port->doc);
        nd_text_member(out, "matrices", structures[port->structure]);
        nd_text_print(out, "}");
    }
    nd_text_print(out, "]");
}

static void describe_op(const nd_op *op, const char *family, nd_text *out)
{
    nd_text_print(out, "{\"name\": \"%s\", \"family\": \"%s\"", op->name, family);
    nd_text_member(out, "doc", op->doc);
    describe_ports("inputs", op->inputs, out);
    nd_text_print(out, ", \"arguments\": [");
    for (const nd_argument *argument = op->arguments; argument->name; argument++) {
        const bool has_default = argument->absence == ND_FALLS_BACK;
        nd_argument_describe(argument, has_default ? &argument->fallback : NULL, out);
    }
    nd_text_print(out, "]");
    describe_ports("outputs", op->outputs, out);
    if (op->max_sliced_order)
        nd_text_item(out, "\"max_sliced_order\": %" PRId64, op->max_sliced_order);
    nd_text_print(out, "}");
}

void nd_ops_print_each(void (*print)(const nd_op *op, const char *family, nd_text *out),
                       nd_text *out)
{
    for (size_t i = 0; i < ND_COUNT(families); i++) {
        for (const nd_op *op = families[i].ops; op->name; op++) {
            if (op != families[0].ops) nd_text_print(out, ", ");
            print(op, families[i].name, out);
        }
    }
}

void nd_ops_describe(nd_text *out)
{
    nd_text_print(out, "[");
    nd_ops_print_each(describe_op, out);
    nd_text_print(out, "]");
}

/* Only some products depend on these preparations, so a failure is no reason to serve nothing. */
static void warn_unprepared(const char *products, nd_status st)
{
    if (st.code) nd_log("%s may fail or start slowly: %s", products, st.message);
}

nd_status nd_ops_prepare(nd_device *device)
{
    nd_stream *stream;
    ND_TRY(device->open_stream(device, &stream));
    nd_status st = nd_gemm_warm_up(stream, ND_GEMM_SUBTRACT);
    if (!st.code) warn_unprepared("linear layers", nd_gemm_warm_up(stream, ND_GEMM_LINEAR));
    if (!st.code) warn_unprepared("int8 products", nd_gemm_warm_up(stream, ND_GEMM_INT8));
    if (!st.code) st = nd_stream_wait(stream);
    device->close_stream(stream);
    return st;
}
