/* What the linear-algebra ops share, whether cholesky, solve, call or program runs them. */
#include "clients/cli/commands.h"

const char *nd_matrix_key(const char *op)
{
    if (!strcmp(op, "cholesky") || !strcmp(op, "spd_solve")) return "a";
    return strstr(op, "cholesky_") || !strcmp(op, "triangular_solve") ? "factor" : NULL;
}

/* The order of square matrices, or 0 if the tensor holds none. */
static int64_t order_of(const numd_tensor *matrix)
{
    const int rank = matrix->rank;
    return rank >= 2 && matrix->shape[rank - 1] == matrix->shape[rank - 2] ? matrix->shape[rank - 1]
                                                                           : 0;
}

nd_read_options nd_matrix_reading(const nd_invocation *run, const char *key, bool beside_right_side,
                                  nd_labels *labels)
{
    nd_read_options reading = run->options->reading;
    reading.square = true;
    reading.triangular = !strcmp(key, "factor");
    reading.beside_right_side = beside_right_side;
    reading.found = labels;
    return reading;
}

nd_status nd_load_right_side(const nd_invocation *run, const char *operand, const char *name,
                             const numd_tensor *matrix, const nd_labels *matrix_labels,
                             numd_tensor *b, nd_labels *labels)
{
    const int64_t n = order_of(matrix);
    nd_read_options reading = run->options->reading;
    reading.right_side = true;
    reading.rows = n;
    reading.found = labels;
    ND_TRY(nd_load_input(run, operand, name, reading, b));

    /* Text has no vectors, and one that is written on a single line can mean nothing else. */
    if (matrix->rank == 2 && b->rank == 2 && n > 1 && b->shape[0] == 1 && b->shape[1] == n) {
        *b = (numd_tensor){b->dtype, 1, {n}, b->data};
        *labels = (nd_labels){.rows = labels->columns, .columns = labels->rows};
    }
    bool named = nd_label_list_has_names(&labels->rows);
    nd_status st = nd_labels_align(matrix_labels, &labels->rows, b);
    nd_status_locate(&st, "%s", operand);
    named |= nd_label_list_has_names(&labels->rows);

    /* Rows that are merely numbered, in the matrix's order, need no labels. */
    if (!named) nd_labels_clear(labels);
    if (labels->columns.count == 1) nd_label_list_clear(&labels->columns);
    if (!st.code && labels->rows.count && !matrix_labels->rows.count &&
        !matrix_labels->columns.count)
        nd_warn("%s has labels but the matrix has none, so its rows are taken in their order",
                operand);
    return st;
}

nd_status nd_system_load(const nd_invocation *run, const char *key, const char *matrix,
                         const char *b, nd_system *out)
{
    *out = (nd_system){0};
    nd_labels labels = {0};
    const nd_read_options reading = nd_matrix_reading(run, key, b != NULL, &labels);
    nd_status st = matrix ? nd_load_input(run, matrix, key, reading, &out->matrix) : nd_ok();
    if (!st.code && b)
        st = nd_load_right_side(run, b, "b", &out->matrix, &labels, &out->b, &out->labels);
    nd_labels_clear(&labels);
    return st;
}

void nd_system_free(nd_system *system)
{
    numd_tensor_free(&system->matrix);
    numd_tensor_free(&system->b);
    nd_labels_clear(&system->labels);
}

void nd_add_factoring_options(const nd_options *options, numd_call *call)
{
    if (options->upper) numd_call_text(call, "upper", options->upper == ND_YES ? "true" : "false");
    if (options->unchecked) numd_call_text(call, "check", "false");
    if (options->jitter) numd_call_text(call, "jitter", options->jitter);
    if (options->tries) numd_call_text(call, "tries", options->tries);
    if (options->precision) numd_call_text(call, "precision", options->precision);
}
