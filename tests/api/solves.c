/* The ops that use a factor: the three solves, the inverse and the log determinant. */
#include "tests/api/harness/api.h"

static const char *const solves[][2] = {
    {"cholesky_solve", "factor"}, {"spd_solve", "a"}, {"triangular_solve", "factor"}};

static api_reply solve(const char *op_and_query, api_tensor matrix, api_tensor b)
{
    const char *input = strncmp(op_and_query, "spd", 3) ? "factor" : "a";
    return POST(text("/v1/ops/%s", op_and_query), SAFETENSORS({input, matrix}, {"b", b}));
}

/* The op, sent matrix and b = system x in dtype, must find x. */
static void assert_finds(api_tensor x, const char *op_and_query, api_dtype dtype, api_tensor matrix,
                         api_tensor system)
{
    const api_tensor b = converted(product(system, x), dtype);
    assert_computed(output(solve(op_and_query, converted(matrix, dtype), b), "x"), dtype, x);
}

/* NaN fills the triangle that must not be read. */
static void assert_every_solve_finds(api_tensor x, api_dtype dtype, const char *matrix_shape)
{
    const api_tensor a = random_spd(dtype, matrix_shape, 1), l = reference_factor(a);
    const api_tensor lower = with_upper_triangle(l, NAN), upper = transposed(lower);
    const api_tensor half = with_upper_triangle(a, NAN);
    assert_finds(x, "cholesky_solve?upper=false", dtype, lower, a);
    assert_finds(x, "cholesky_solve?upper=true", dtype, upper, a);
    assert_finds(x, "spd_solve?upper=false", dtype, half, a);
    assert_finds(x, "spd_solve?upper=true", dtype, transposed(half), a);
    assert_finds(x, "triangular_solve?upper=false", dtype, lower, l);
    assert_finds(x, "triangular_solve?upper=false&transpose=true", dtype, lower, transposed(l));
    assert_finds(x, "triangular_solve?upper=true", dtype, upper, transposed(l));
    assert_finds(x, "triangular_solve?upper=true&transpose=true", dtype, upper, l);
}

static void solves_find_a_known_solution(void)
{
    const char *const shapes[][2] = {{"1,1", "1,1"},
                                     {"5,5", "5,3"},
                                     {"40,6,6", "40,6,1"},
                                     {"2,3,33,33", "2,3,33,40"},
                                     {"2,150,150", "2,150,2"}};
    for (size_t i = 0; i < ND_COUNT(shapes); i++)
        for (api_dtype dtype = F64; dtype <= F32; dtype++)
            assert_every_solve_finds(random_tensor(F64, shapes[i][1], 2), dtype, shapes[i][0]);
}

static void a_matrix_without_batch_dimensions_serves_every_batch(void)
{
    assert_every_solve_finds(random_tensor(F64, "3,4,2", 3), F64, "4,4");
    assert_every_solve_finds(random_tensor(F64, "2,3,140,1", 4), F32, "140,140");
}

static void b_with_one_dimension_fewer_is_vectors(void)
{
    const char *const shapes[][2] = {{"4,4", "4"}, {"3,4,4", "3,4"}, {"4,4,4", "4,4"}};
    for (size_t i = 0; i < ND_COUNT(shapes); i++) {
        const api_tensor a = random_spd(F64, shapes[i][0], 5), l = reference_factor(a);
        const api_tensor x = random_tensor(F64, shapes[i][1], 6);
        const api_tensor columns = reshaped(x, text("%s,1", x.shape));
        const api_tensor ax = reshaped(product(a, columns), x.shape);
        const api_tensor lx = reshaped(product(l, columns), x.shape);
        assert_computed(output(solve("spd_solve", a, ax), "x"), F64, x);
        assert_computed(output(solve("cholesky_solve", l, ax), "x"), F64, x);
        assert_computed(output(solve("triangular_solve", l, lx), "x"), F64, x);
    }
}

static void shapes_that_do_not_fit_are_refused(void)
{
    const char *const misfits[][2] = {{"3,3", "4"},       {"3,3", "2,3"},        {"3,3", ""},
                                      {"2,3,3", "3"},     {"2,3,3", "3,3"},      {"2,3,3", "4,3,1"},
                                      {"1,3,3", "2,3,1"}, {"2,3,3", "5,2,3,1"},  {"3,2", "3,1"},
                                      {"3", "3"},         {"2,4,3,3", "4,2,3,1"}};
    for (size_t op = 0; op < ND_COUNT(solves); op++)
        for (size_t i = 0; i < ND_COUNT(misfits); i++)
            assert_refused(
                solve(solves[op][0], zeros(F32, misfits[i][0]), zeros(F32, misfits[i][1])),
                "bad_argument");
    assert_refused(POST("/v1/ops/cholesky_inverse", npy(zeros(F32, "2,3"))), "bad_argument");
    assert_refused(POST("/v1/ops/cholesky_logdet", npy(zeros(F32, "3"))), "bad_argument");
}

static void empty_systems_have_empty_solutions(void)
{
    const char *const shapes[][2] = {
        {"0,0", "0"}, {"0,0", "0,2"}, {"3,3", "3,0"}, {"0,3,3", "0,3,2"}, {"3,3", "0,3,2"}};
    for (size_t op = 0; op < ND_COUNT(solves); op++) {
        for (size_t i = 0; i < ND_COUNT(shapes); i++) {
            const api_tensor b = zeros(F64, shapes[i][1]);
            assert_same(output(solve(solves[op][0], identities(shapes[i][0]), b), "x"), b);
        }
    }
    assert_same(tensor_of(POST("/v1/ops/cholesky_inverse", npy(zeros(F32, "0,3,3")))),
                zeros(F32, "0,3,3"));
    assert_close(tensor_of(POST("/v1/ops/cholesky_logdet", npy(zeros(F32, "2,0,0")))),
                 zeros(F32, "2"), 0);
}

static void mixed_inputs_compute_in_the_wider(void)
{
    const api_dtype mixes[][3] = {{F32, F64, F64},  {F64, F32, F64}, {F16, F32, F32},
                                  {BF16, F16, F32}, {F32, I32, F64}, {U8, F16, F64}};
    for (size_t op = 0; op < ND_COUNT(solves); op++) {
        for (size_t i = 0; i < ND_COUNT(mixes); i++) {
            const api_reply reply =
                solve(solves[op][0], TENSOR(mixes[i][0], "1,1", 3), TENSOR(mixes[i][1], "1", 1));
            assert_computed(output(reply, "x"), mixes[i][2], TENSOR(F64, "1", 1.0 / (op ? 3 : 9)));
        }
    }
}

static void a_bare_b_takes_the_dtype_of_the_matrix(void)
{
    put_buffer("eye", converted(identities("2,2"), F32));
    for (size_t op = 0; op < ND_COUNT(solves); op++) {
        const api_body call = json("{'b': [0.1, 2], '%s': {'buffer': 'eye'}}", solves[op][1]);
        assert_computed(output(POST(text("/v1/ops/%s", solves[op][0]), call), "x"), F32,
                        TENSOR(F64, "2", 0.1, 2));
    }
    const api_body beside_integers =
        json("{'a': %s, 'b': [0.5]}", json_tensor(TENSOR(I32, "1,1", 4)));
    assert_computed(output(POST("/v1/ops/spd_solve", beside_integers), "x"), F64,
                    TENSOR(F64, "1", 0.125));
}

static void a_stored_factor_serves_many_solves_and_stays_as_it_is(void)
{
    const api_tensor a = random_spd(F64, "2,9,9", 7), x = random_tensor(F64, "2,9,2", 8);
    assert_status(POST("/v1/ops/cholesky?store.factor=L", npy(a)), 200);
    put_buffer("b", product(a, x));
    const api_holdings before = holdings();
    for (int round = 0; round < 3; round++)
        assert_computed(output(POST("/v1/ops/cholesky_solve?factor=@L&b=@b"), "x"), F64, x);
    assert_status(POST("/v1/ops/cholesky_inverse?factor=@L"), 200);
    assert_status(POST("/v1/ops/spd_solve?a=@L&b=@b&check=false"), 200);
    assert_unchanged(before);
}

static void spd_solve_fails_and_retries_as_cholesky_does(void)
{
    const api_tensor a = TENSOR(F64, "2,1,1", 4, -1), b = TENSOR(F64, "2,1", 8, 8);
    const api_reply checked = solve("spd_solve", a, b);
    assert_refused(checked, "not_positive_definite");
    assert_json(checked, "{'error': {'index': 1, 'minor': 1, 'failed': 1}}");

    const api_reply unchecked = solve("spd_solve?check=false", a, b);
    assert_same(output(unchecked, "info"), TENSOR(I32, "2", 0, 1));
    assert_computed(output(unchecked, "x"), F64, TENSOR(F64, "2,1", 2, NAN));

    const api_reply mended = solve("spd_solve?jitter=0.5", a, b);
    assert_computed(output(mended, "jitter"), F64, TENSOR(F64, "2", 0, 5));
    assert_computed(output(mended, "x"), F64, TENSOR(F64, "2,1", 2, 2));
}

static void assert_inverts(const char *query, api_dtype dtype, api_tensor factor, api_tensor a)
{
    const api_tensor inverse =
        tensor_of(POST(text("/v1/ops/cholesky_inverse%s", query), npy(converted(factor, dtype))));
    assert_computed(converted(product(a, converted(inverse, F64)), inverse.dtype), dtype,
                    identities(a.shape));
}

static void the_inverse_undoes_the_matrix(void)
{
    for (const char *const *shape = WORDS("1,1", "2,3,7,7", "2,150,150"); *shape; shape++) {
        for (api_dtype dtype = F64; dtype <= F32; dtype++) {
            const api_tensor a = random_spd(dtype, *shape, 9);
            const api_tensor lower = with_upper_triangle(reference_factor(a), NAN);
            assert_inverts("?upper=false", dtype, lower, a);
            assert_inverts("?upper=true", dtype, transposed(lower), a);
        }
    }
}

static void logdet_is_that_of_the_original_matrix(void)
{
    assert_computed(
        output(POST("/v1/ops/cholesky_logdet", json("{'factor': [[2, 0], [1, 3]]}")), "logdet"),
        F64, TENSOR(F64, "", log(36)));

    /* The determinant itself is far past f32's range. */
    const size_t n = 150;
    const api_tensor l = reference_factor(random_spd(F64, "2,1,150,150", 10));
    double sums[2] = {0};
    for (size_t row = 0; row < 2 * n; row++)
        sums[row / n] += 2 * log(element(l, row * n + row % n));
    for (api_dtype dtype = F64; dtype <= F32; dtype++) {
        const api_body upper = npy(converted(transposed(l), dtype));
        assert_computed(tensor_of(POST("/v1/ops/cholesky_logdet", upper)), dtype,
                        TENSOR(F64, "2,1", sums[0], sums[1]));
    }
}

int main(void)
{
    const api_case cases[] = {
        CASE(solves_find_a_known_solution),
        CASE(a_matrix_without_batch_dimensions_serves_every_batch),
        CASE(b_with_one_dimension_fewer_is_vectors),
        CASE(shapes_that_do_not_fit_are_refused),
        CASE(empty_systems_have_empty_solutions),
        CASE(mixed_inputs_compute_in_the_wider),
        CASE(a_bare_b_takes_the_dtype_of_the_matrix),
        CASE(a_stored_factor_serves_many_solves_and_stays_as_it_is),
        CASE(spd_solve_fails_and_retries_as_cholesky_does),
        CASE(the_inverse_undoes_the_matrix),
        CASE(logdet_is_that_of_the_original_matrix),
    };
    return run_cases(cases, NULL);
}
