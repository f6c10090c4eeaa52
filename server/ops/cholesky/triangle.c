#include "server/ops/cholesky/triangle.h"

#include <inttypes.h>
#include <stdio.h>

#include "server/engine/validate.h"

#define ELEMENT "element [%" PRId64 ", %" PRId64 "]"

static const nd_proof proof_of[] = {[ND_FINITE] = ND_PROVED_FINITE,
                                    [ND_SYMMETRIC] = ND_PROVED_UNAMBIGUOUS,
                                    [ND_ZERO_ABOVE] = ND_PROVED_ZERO_ABOVE,
                                    [ND_TRIANGULAR] = ND_PROVED_TRIANGULAR};

nd_matrix_name nd_name_matrix(const nd_matrices *matrices, int64_t index)
{
    nd_matrix_name name = {"the matrix"};
    if (matrices->batch > 1)
        snprintf(name.text, sizeof name.text, "matrix %" PRId64 " of %" PRId64, index,
                 matrices->batch);
    return name;
}

static bool is_needed(const nd_triangle_check *check)
{
    return check->value->tensor.block->bytes > 0 &&
           !nd_is_proved(check->value, proof_of[check->property], &check->matrices);
}

/* task has its property and its outputs. */
static nd_status inspect(const nd_triangle_check *check, nd_inspect_task task)
{
    task.matrices = check->matrices;
    task.data = nd_tensor_data(&check->value->tensor);
    return nd_cholesky_for(check->scratch->device)->inspect(check->scratch->stream, &task);
}

/* Finds the first element at fault, or else records the proof. */
static nd_status locate(const nd_triangle_check *check, nd_element *out)
{
    nd_scratch *scratch = check->scratch;
    nd_block *word, *filled_above = NULL;
    ND_TRY(nd_first_bad_open(scratch, &word));
    if (check->property == ND_SYMMETRIC) {
        ND_TRY(nd_scratch_block(scratch, check->matrices.batch, &filled_above));
        ND_TRY(nd_stream_fill(scratch->stream, filled_above->data, 0, filled_above->bytes));
        ND_TRY(inspect(check,
                       (nd_inspect_task){.property = ND_ZERO_ABOVE, .marks = filled_above->data}));
    }
    ND_TRY(inspect(check, (nd_inspect_task){.property = check->property,
                                            .only = filled_above ? filled_above->data : NULL,
                                            .first = word->data}));
    int64_t at;
    ND_TRY(nd_first_bad_read(scratch, word, &at));
    if (at < 0) {
        *out = (nd_element){.matrix = -1};
        nd_record_proof(check->value, proof_of[check->property], &check->matrices);
        return nd_ok();
    }
    const int64_t n = check->matrices.n;
    *out = (nd_element){at / n / n, at / n % n, at % n};
    return nd_fetch_real(scratch, &check->value->tensor, at, &out->value);
}

static nd_status word_refusal(const nd_triangle_check *check, nd_element at, double mirror)
{
    const nd_matrix_name which = nd_name_matrix(&check->matrices, at.matrix);
    if (check->property == ND_SYMMETRIC)
        return nd_fail(ND_BAD_ARGUMENT,
                       "a: %s is not symmetric: " ELEMENT " is %.7g, but " ELEMENT
                       " is %.7g; if one triangle holds it, say which with upper=true or "
                       "upper=false",
                       which.text, at.row, at.column, at.value, at.column, at.row, mirror);
    if (mirror != 0)
        return nd_fail(ND_BAD_ARGUMENT,
                       "factor: %s is not triangular: " ELEMENT
                       " is %.7g, and its mirror image is %.7g; give a symmetric matrix to "
                       "cholesky first, or if one triangle is a factor, say which with upper=true "
                       "or upper=false",
                       which.text, at.row, at.column, at.value, mirror);
    return nd_fail(ND_BAD_ARGUMENT,
                   "factor: %s is not lower triangular: " ELEMENT
                   " is %.7g; say upper=true for an upper factor, such as SciPy's, or upper=false "
                   "to read only the lower triangle",
                   which.text, at.row, at.column, at.value);
}

static nd_status refuse(const nd_triangle_check *check, nd_element at)
{
    const int64_t n = check->matrices.n;
    double mirror;
    ND_TRY(nd_fetch_real(check->scratch, &check->value->tensor,
                         (at.matrix * n + at.column) * n + at.row, &mirror));
    nd_status st = word_refusal(check, at, mirror);
    nd_status_add_detail(&st, "index", at.matrix);
    nd_status_add_detail(&st, "row", at.row);
    nd_status_add_detail(&st, "column", at.column);
    return st;
}

nd_status nd_triangle_check_open(nd_scratch *scratch, const nd_value *value,
                                 const nd_matrices *matrices, nd_property property,
                                 nd_triangle_check *out)
{
    *out = (nd_triangle_check){scratch, value, *matrices, property};
    return is_needed(out) ? nd_scratch_alarms(scratch, 1, &out->alarm) : nd_ok();
}

nd_status nd_triangle_check_begin(nd_scratch *scratch, const nd_value *value,
                                  const nd_matrices *matrices, nd_property property,
                                  nd_triangle_check *out)
{
    ND_TRY(nd_triangle_check_open(scratch, value, matrices, property, out));
    if (!out->alarm) return nd_ok();
    return inspect(out, (nd_inspect_task){.property = property, .alarm = out->alarm->data});
}

nd_status nd_triangle_check_finish(const nd_triangle_check *check)
{
    if (!check->alarm) return nd_ok();
    uint8_t alarm;
    ND_TRY(nd_block_fetch(check->alarm, check->scratch->stream, 0, &alarm, sizeof alarm));
    if (!alarm) {
        nd_record_proof(check->value, proof_of[check->property], &check->matrices);
        return nd_ok();
    }
    nd_element at;
    ND_TRY(locate(check, &at));
    return at.matrix < 0 ? nd_ok() : refuse(check, at);
}

nd_status nd_find_non_finite(nd_scratch *scratch, const nd_value *value,
                             const nd_matrices *matrices, nd_element *out)
{
    const nd_triangle_check check = {scratch, value, *matrices, ND_FINITE};
    *out = (nd_element){.matrix = -1};
    return is_needed(&check) ? locate(&check, out) : nd_ok();
}
