/* The files that numctl reads. A matrix that is read survives being written and read again, and a
 * checkpoint holds the same tensors whether it is read as a stream or a tensor at a time. */
#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

#include "clients/cli/checkpoint/rewrite.h"
#include "tests/fuzz/fuzz.h"

numd_status __real_numd_tensor_alloc(numd_tensor *tensor);
numd_status __wrap_numd_tensor_alloc(numd_tensor *tensor);
int __wrap_fsync(int descriptor);
nd_status __wrap_nd_rewrite_run(const nd_invocation *run, const nd_converter *converter);

/* A sparse file of a few bytes may rightly describe a matrix of any size. */
numd_status __wrap_numd_tensor_alloc(numd_tensor *tensor)
{
    const bool small = numd_tensor_bytes(tensor) <= 16 * ND_KIB;
    return small ? __real_numd_tensor_alloc(tensor) : NUMD_INVALID;
}

int __wrap_fsync(int descriptor)
{
    (void)descriptor;
    return 0;
}

/* Only the plan: it does all the parsing, and needs no daemon. */
nd_status __wrap_nd_rewrite_run(const nd_invocation *run, const nd_converter *converter)
{
    nd_rewrite job = {run, converter};
    REQUIRE_OK(nd_checkpoint_open(run->operands[0], &job.in));
    REQUIRE((job.fates = calloc(job.in.count + 1, sizeof *job.fates)));
    const nd_status st = converter->plan(&job);
    nd_checkpoint_close(&job.in);
    nd_checkpoint_close(&job.out);
    free(job.fates);
    return st;
}

/* In place of libnumd's, which progress.c names. A plan makes no call, so nothing reaches them. */
const char *numd_error_message(void)
{
    abort();
}

const char *numd_error_code(void)
{
    abort();
}

static const char *const names[] = {"m", "m.csv", "m.tsv", "m.txt", "m.mtx", "m.json", "m.npy"};
static char folder[] = "/dev/shm/numd-fuzz-XXXXXX";

typedef struct {
    char text[sizeof folder + 16];
} path_text;

static path_text path_of(const char *name)
{
    path_text path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static void remove_folder(void)
{
    for (size_t i = 0; i < ND_COUNT(names); i++)
        unlink(path_of(names[i]).text);
    rmdir(folder);
}

static void read_back(const char *name, const numd_tensor *matrix)
{
    const nd_encoder_tensor tensor = nd_memory_tensor("", matrix);
    nd_text warnings = {0};
    nd_tensor_list back = {0};
    /* Left to detection, a first row of 0, 1, 2 is a header, and "1,5" is one number. */
    const nd_read_options options = {
        .decimal = '.', .header = ND_NO, .labels = ND_NO, .warnings = &warnings};
    REQUIRE_OK(nd_file_write(path_of(name).text, &tensor, 1, NULL));
    REQUIRE_OK(nd_file_read(path_of(name).text, &options, &back));
    const nd_spec got = nd_spec_of(&back.items[0].tensor);
    REQUIRE(back.count == 1 && nd_spec_equal(&got, &tensor.spec));
    REQUIRE(same_values(&got, matrix->data, back.items[0].tensor.data));
    nd_tensor_list_clear(&back);
    nd_text_free(&warnings);
}

static void try_checkpoint(char *path, const nd_tensor_list *streamed)
{
    nd_checkpoint in = {0};
    const bool opens = accepted(nd_checkpoint_open(path, &in));
    /* A checkpoint copies the dtypes that numd lacks, which the stream widens or refuses. */
    bool comparable = opens;
    for (size_t i = 0; opens && i < in.count; i++)
        comparable &= !in.tensors[i].foreign;
    REQUIRE(!comparable || (streamed && streamed->count == in.count));
    for (size_t i = 0; comparable && i < in.count; i++) {
        const nd_named_tensor *item = &streamed->items[i];
        const nd_stored *stored = nd_checkpoint_find(&in, nd_key_of(item->name, ""));
        const nd_spec spec = nd_spec_of(&item->tensor);
        REQUIRE(stored && nd_spec_equal(&stored->spec, &spec));
        numd_tensor loaded;
        REQUIRE_OK(nd_checkpoint_load(&in, stored, &loaded));
        REQUIRE(same_values(&spec, loaded.data, item->tensor.data));
        numd_tensor_free(&loaded);
    }
    nd_checkpoint_close(&in);
    if (!opens) return;
    const nd_options options = {.dtype = ND_DTYPE_COUNT, .format = "nf4", .block_size = 64};
    const nd_invocation run = {&options, .operands = &path, .operand_count = 1};
    accepted(nd_command_quantize(&run));
    accepted(nd_command_dequantize(&run));
}

static nd_read_options choose_options(uint64_t *choices)
{
    if (choose(choices, 2)) return (nd_read_options){0};
    nd_read_options options = {0};
    options.separator = "\0\0,;\t "[choose(choices, 6)];
    options.decimal = "\0\0.,"[choose(choices, 4)];
    options.header = (nd_choice)choose(choices, 3);
    options.labels = (nd_choice)choose(choices, 3);
    options.skip = choose(choices, 4) == 0;
    options.sum_duplicates = choose(choices, 2);
    options.square = choose(choices, 2);
    options.rows = (int64_t)choose(choices, 3);
    options.triangular = choose(choices, 2);
    options.beside_right_side = choose(choices, 2);
    options.right_side = choose(choices, 2);
    options.wanted = choose(choices, 2) ? "a" : NULL;
    return options;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    REQUIRE(mkdtemp(folder) && !atexit(remove_folder));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint64_t choices = hash_of(data, size);
    /* Most often with no extension, so that the contents decide. */
    path_text path = path_of(names[choose(&choices, 4) ? 0 : choose(&choices, ND_COUNT(names))]);
    const int file = open(path.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    REQUIRE(file >= 0 && write(file, data, size) == (ssize_t)size && !close(file));

    nd_text warnings = {0};
    nd_tensor_list list = {0};
    nd_read_options options = choose_options(&choices);
    options.warnings = &warnings;
    const bool read = accepted(nd_file_read(path.text, &options, &list));
    if (!strchr(path.text, '.')) try_checkpoint(path.text, read ? &list : NULL);
    for (size_t i = 0; read && i < list.count; i++) {
        const numd_tensor *tensor = &list.items[i].tensor;
        if (tensor->dtype == NUMD_F64 && tensor->rank == 2 && numd_tensor_bytes(tensor))
            read_back(names[1 + choose(&choices, ND_COUNT(names) - 1)], tensor);
    }
    nd_tensor_list_clear(&list);
    nd_text_free(&warnings);
    return 0;
}
