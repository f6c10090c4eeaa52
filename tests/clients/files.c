/* Writing files, and reading those that are also wire formats. */
#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/clients/support.h"

static nd_status write_tensor(const char *path, const numd_tensor *tensor)
{
    const nd_encoder_tensor view = nd_memory_tensor("t", tensor);
    return nd_file_write(path, &view, 1, NULL);
}

static void assert_comes_back(const char *path, const numd_tensor *tensor)
{
    assert_ok(write_tensor(path, tensor));
    numd_tensor found = read_tensor(path);
    assert_same_tensor(&found, tensor);
    numd_tensor_free(&found);
}

static void every_format_keeps_every_bit_of_a_double(void **state)
{
    (void)state;
    numd_tensor matrix = random_tensor((numd_tensor){NUMD_F64, 2, {61, 47}}, 3);
    double *values = matrix.data;
    for (int i = 0; i < 61 * 47; i++)
        if (isnan(values[i])) values[i] = INFINITY; /* text has only one NaN */
    memcpy(values, (double[]){-0.0, 0.1 + 0.2, 0x1p-1074, 0x1.fffffffffffffp1023},
           4 * sizeof *values);

    const char *paths[] = {"m.npy", "m.safetensors", "m.json", "m.mtx", "m.csv", "m.TSV", "m.txt"};
    for (size_t i = 0; i < ND_COUNT(paths); i++)
        assert_comes_back(paths[i], &matrix);
    numd_tensor_free(&matrix);
}

static void binary_formats_keep_dtype_and_shape(void **state)
{
    (void)state;
    for (int dtype = NUMD_F64; dtype <= NUMD_BOOL; dtype++) {
        numd_tensor tensor =
            random_tensor((numd_tensor){dtype, dtype % 4, {3, dtype % 3, 5}}, dtype);
        assert_comes_back("t.safetensors", &tensor);
        if (dtype == NUMD_BF16)
            assert_fails(write_tensor("t.npy", &tensor), ND_BAD_ARGUMENT, "has no bf16");
        else
            assert_comes_back("t.npy", &tensor);
        numd_tensor_free(&tensor);
    }
}

static void several_tensors_keep_their_names(void **state)
{
    (void)state;
    const numd_tensor a = {NUMD_F32, 1, {2}, (float[]){0.1f, 2}},
                      b = {NUMD_I8, 0, {0}, &(int8_t){-7}};
    const nd_encoder_tensor views[] = {nd_memory_tensor("a", &a), nd_memory_tensor("b \"1\"", &b)};
    for (const char **path = (const char *[]){"t.safetensors", "t.json", NULL}; *path; path++) {
        nd_tensor_list list = {0};
        assert_ok(nd_file_write(*path, views, 2, NULL));
        assert_ok(nd_file_read(*path, &(nd_read_options){0}, &list));
        assert_int_equal(list.count, 2);
        assert_same_tensor(&nd_tensor_list_find(&list, "a")->tensor, &a);
        assert_same_tensor(&nd_tensor_list_find(&list, "b \"1\"")->tensor, &b);
        nd_tensor_list_clear(&list);
    }
}

static void fortran_order_is_undone_on_every_axis(void **state)
{
    (void)state;
    char file[128 + 12] = "\x93NUMPY\1\0\x76";
    snprintf(file + 10, 119, "%-117s\n",
             "{'descr': '|u1', 'fortran_order': True, 'shape': (2, 3, 2), }");
    for (int i = 0; i < 12; i++)
        file[128 + i] = (char)i;
    write_bytes("no-extension", file, sizeof file);
    numd_tensor found = read_tensor("no-extension");
    uint8_t wanted[] = {0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11};
    assert_same_tensor(&found, &(numd_tensor){NUMD_U8, 3, {2, 3, 2}, wanted});
    numd_tensor_free(&found);

    nd_tensor_list list = {0};
    write_bytes("cut.npy", file, sizeof file - 1);
    assert_int_equal(nd_file_read("cut.npy", &(nd_read_options){0}, &list).code, ND_BAD_REQUEST);
    nd_tensor_list_clear(&list);
}

static void other_files_are_named_for_what_they_are(void **state)
{
    (void)state;
    const reading_case cases[] = {{"PK\3\4...", NULL, "zip archive"},
                                  {"\x1f\x8b...", NULL, "gzip data is"},
                                  {" [[4, 2], [2, 3]]", "4 2\n2 3\n"},
                                  {"{\"a\": {\"buffer\": \"K\"}}", NULL, "names the buffer \"K\""}};
    check_readings("m.dat", cases, ND_COUNT(cases));
}

static void a_failed_write_leaves_the_old_file(void **state)
{
    (void)state;
    const numd_tensor old = {NUMD_F64, 2, {1, 1}, &(double){7}};
    numd_tensor large = random_tensor((numd_tensor){NUMD_I64, 2, {100, 100}}, 4);
    assert_ok(write_tensor("m.csv", &old));
    assert_fails(write_tensor("m.csv", &(numd_tensor){NUMD_F64, 3, {1, 1, 1}, old.data}),
                 ND_BAD_ARGUMENT, "holds one matrix");

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, before.rlim_max});
    const nd_status st = write_tensor("m.csv", &large);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_fails(st, ND_INTERNAL, "too large");

    numd_tensor found = read_tensor("m.csv");
    assert_same_tensor(&found, &old);
    glob_t files;
    assert_int_equal(glob("*", 0, NULL, &files), 0);
    assert_int_equal(files.gl_pathc, 1);
    globfree(&files);
    numd_tensor_free(&found);
    numd_tensor_free(&large);
}

static void a_write_keeps_links_and_permissions(void **state)
{
    (void)state;
    write_text("real.csv", "1\n");
    assert_int_equal(chmod("real.csv", 0640) || symlink("real.csv", "link.csv"), 0);
    assert_comes_back("link.csv", &(numd_tensor){NUMD_F64, 2, {1, 1}, &(double){7}});
    struct stat link, real;
    assert_true(!lstat("link.csv", &link) && !stat("real.csv", &real));
    assert_true(S_ISLNK(link.st_mode));
    assert_int_equal(real.st_mode & 0777, 0640);
}

static void a_cast_rounds_but_never_overflows(void **state)
{
    (void)state;
    write_text("m.csv", "0.1\n70000\n");
    numd_tensor tensor = read_tensor("m.csv");
    assert_fails(nd_tensor_cast(&tensor, ND_F16), ND_BAD_ARGUMENT, "element 1 is 70000");
    assert_ok(nd_tensor_cast(&tensor, ND_F32));
    assert_same_tensor(&tensor, &(numd_tensor){NUMD_F32, 2, {2, 1}, (float[]){0.1f, 70000}});
    numd_tensor_free(&tensor);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(every_format_keeps_every_bit_of_a_double),
        scratch_test(binary_formats_keep_dtype_and_shape),
        scratch_test(several_tensors_keep_their_names),
        scratch_test(fortran_order_is_undone_on_every_axis),
        scratch_test(other_files_are_named_for_what_they_are),
        scratch_test(a_failed_write_leaves_the_old_file),
        scratch_test(a_write_keeps_links_and_permissions),
        scratch_test(a_cast_rounds_but_never_overflows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
