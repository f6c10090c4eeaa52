#include "server/ops/cholesky/triangle.h"

#include <inttypes.h>
#include <stdio.h>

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

static bool is_needed(const nd_matrix_input *input, nd_property property)
{
    return nd_spec_bytes(&input->value->tensor.spec) > 0 &&
           !nd_is_proved(input->value, proof_of[property], &input->matrices);
}

/* task has its property and its outputs. */
static nd_status inspect(const nd_matrix_input *input, nd_inspect_task task)
{
    task.matrices = input->matrices;
    task.data = nd_tensor_data(&input->value->tensor);
    return nd_cholesky_for(input->scratch->device)->inspect(input->scratch->stream, &task);
}

/* Finds the first element at fault, or else records the proof. */
static nd_status locate(const nd_matrix_input *input, nd_property property, nd_element *out)
{
    nd_scratch *scratch = input->scratch;
    nd_block *filled_above = NULL;
    nd_check check = {0};
    *out = (nd_element){.matrix = -1};
    if (!is_needed(input, property)) return nd_ok();
    ND_TRY(nd_check_begin_now(scratch, &check));
    if (property == ND_SYMMETRIC) {
        ND_TRY(nd_scratch_block(scratch, input->matrices.batch, &filled_above));
        ND_TRY(nd_stream_fill(scratch->stream, filled_above->data, 0, filled_above->bytes));
        ND_TRY(inspect(input,
                       (nd_inspect_task){.property = ND_ZERO_ABOVE, .marks = filled_above->data}));
    }
    ND_TRY(inspect(input, (nd_inspect_task){.property = property,
                                            .only = filled_above ? filled_above->data : NULL,
                                            .first = check.first_bad}));
    int64_t at;
    ND_TRY(nd_check_read(scratch, &check, &at));
    if (at < 0) {
        nd_record_proof(input->value, proof_of[property], &input->matrices);
        return nd_ok();
    }
    const int64_t n = input->matrices.n;
    *out = (nd_element){at / n / n, at / n % n, at % n};
    return nd_fetch_real(scratch, &input->value->tensor, at, &out->value);
}

static nd_status word_refusal(nd_matrix_name which, nd_property property, nd_element at,
                              double mirror)
{
    if (property == ND_SYMMETRIC)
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

nd_status nd_triangle_refuse(const nd_matrix_input *input, nd_property property)
{
    const int64_t n = input->matrices.n;
    nd_element at;
    double mirror;
    ND_TRY(locate(input, property, &at));
    if (at.matrix < 0) return nd_ok();
    ND_TRY(nd_fetch_real(input->scratch, &input->value->tensor,
                         (at.matrix * n + at.column) * n + at.row, &mirror));
    nd_status st = word_refusal(nd_name_matrix(&input->matrices, at.matrix), property, at, mirror);
    nd_status_add_detail(&st, "index", at.matrix);
    nd_status_add_detail(&st, "row", at.row);
    nd_status_add_detail(&st, "column", at.column);
    return st;
}

bool nd_triangle_needs_check(const nd_matrix_input *input, nd_property property)
{
    nd_expect_proof(input->value, proof_of[property], &input->matrices);
    return is_needed(input, property);
}

nd_status nd_triangle_check(const nd_matrix_input *input, nd_property property, uint8_t *alarm)
{
    if (!nd_triangle_needs_check(input, property)) return nd_ok();
    return inspect(input, (nd_inspect_task){.property = property, .alarm = alarm});
}

nd_status nd_find_non_finite(const nd_matrix_input *input, nd_element *out)
{
    return locate(input, ND_FINITE, out);
}
