#include "clients/cli/checkpoint/rewrite.h"

#include <stdlib.h>

#include "clients/cli/progress.h"
#include "common/parse.h"

#define COPY_BYTES (4 * ND_MIB)

nd_status nd_command_rewrite_check(const nd_invocation *run)
{
    const char *output = run->options->output;
    if (output && nd_file_kind_of(output) == ND_FILE_SAFETENSORS) return nd_ok();
    return nd_fail(ND_BAD_REQUEST, "%s needs -o FILE.safetensors", run->options->words[0]);
}

nd_status nd_rewrite_each(nd_rewrite *job, nd_rewrite_visitor *visit)
{
    for (size_t i = 0; i < job->in.count; i++) {
        nd_status st = visit(job, &job->in.tensors[i]);
        nd_status_locate(&st, "tensor \"%.200s\"", job->in.tensors[i].name);
        if (st.code) return st;
    }
    return nd_ok();
}

bool nd_rewrite_transposes(const nd_rewrite *job, const char *name)
{
    const nd_choice told = job->run->options->conv1d;
    return (told == ND_DETECT ? job->conv1d : told == ND_YES) && nd_has_conv1d_name(name);
}

nd_status nd_transpose(numd_tensor *matrix)
{
    numd_tensor view = {matrix->dtype, 2, {matrix->shape[1], matrix->shape[0]}, matrix->data};
    ND_TRY(nd_tensor_from_column_major(&view));
    *matrix = view;
    return nd_ok();
}

static nd_status writing(const nd_rewrite *job, nd_status st)
{
    nd_status_locate(&st, "cannot write %s", job->run->options->output);
    return st;
}

nd_status nd_rewrite_save(nd_rewrite *job, nd_key key, const numd_tensor *tensor)
{
    const nd_stored *place = nd_checkpoint_find(&job->out, key);
    const uint64_t bytes = nd_spec_bytes(&place->spec);
    if (!tensor || (nd_dtype)tensor->dtype != place->spec.dtype ||
        numd_tensor_bytes(tensor) != bytes)
        return nd_fail(ND_INTERNAL, "the daemon's reply does not fit \"%.200s\"", place->name);
    return writing(job, nd_checkpoint_write(&job->out, place->offset, tensor->data, bytes));
}

/* ---- The steps ---- */

/* Quantizing loses bits, and the input may be the only copy that has them. */
static nd_status refuse_same_file(const nd_rewrite *job)
{
    const struct stat *in = &job->in.identity;
    struct stat out;
    if (stat(job->run->options->output, &out) || out.st_dev != in->st_dev ||
        out.st_ino != in->st_ino)
        return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "-o names this same file; give the output another name");
}

static nd_status plan(nd_rewrite *job)
{
    ND_TRY(nd_checkpoint_open(job->run->operands[0], &job->in));
    ND_TRY(refuse_same_file(job));
    job->fates = calloc(job->in.count + 1, sizeof *job->fates);
    if (!job->fates) return nd_no_host_memory();
    ND_TRY(job->converter->plan(job));
    for (size_t i = 0; i < job->in.count; i++) {
        const nd_stored *tensor = &job->in.tensors[i];
        if (job->fates[i] == ND_COPIED)
            ND_TRY(nd_checkpoint_declare(&job->out, nd_key_of(tensor->name, ""), tensor->spec));
    }
    return nd_ok();
}

static nd_status copy(nd_rewrite *job, const nd_stored *from)
{
    static char piece[COPY_BYTES];
    const nd_stored *to = nd_checkpoint_find(&job->out, nd_key_of(from->name, ""));
    const uint64_t bytes = nd_spec_bytes(&from->spec);
    for (uint64_t at = 0; at < bytes; at += sizeof piece) {
        const size_t length = ND_MIN(bytes - at, sizeof piece);
        ND_TRY(nd_checkpoint_read(&job->in, from->offset + at, piece, length));
        ND_TRY(writing(job, nd_checkpoint_write(&job->out, to->offset + at, piece, length)));
        ND_TRY(nd_progress_advance(length));
    }
    return nd_ok();
}

static nd_status carry_over(nd_rewrite *job, const nd_stored *tensor)
{
    const nd_fate fate = *nd_fate_of(job, tensor);
    if (fate == ND_COPIED) return copy(job, tensor);
    if (fate == ND_CONVERTED) ND_TRY(job->converter->convert(job, tensor));
    return nd_progress_advance(nd_spec_bytes(&tensor->spec));
}

static nd_status write_all(nd_rewrite *job)
{
    const char *path = job->run->options->output;
    ND_TRY(writing(job, nd_checkpoint_begin(&job->out, path, job->in.header.metadata)));
    ND_TRY(nd_rewrite_each(job, carry_over));
    return writing(job, nd_checkpoint_commit(&job->out));
}

static uint64_t total_bytes(const nd_checkpoint *checkpoint)
{
    uint64_t total = 0;
    for (size_t i = 0; i < checkpoint->count; i++)
        total += nd_spec_bytes(&checkpoint->tensors[i].spec);
    return total;
}

static void report(const nd_rewrite *job)
{
    size_t counts[ND_ABSORBED + 1] = {0}, transposed = 0;
    for (size_t i = 0; i < job->in.count; i++) {
        const nd_stored *tensor = &job->in.tensors[i];
        counts[job->fates[i]]++;
        transposed += job->fates[i] == ND_CONVERTED && nd_rewrite_transposes(job, tensor->name);
        if (job->fates[i] == ND_COPIED && job->converter->explain)
            job->converter->explain(job, tensor);
    }
    if (transposed) printf("transposed %zu, as GPT-2's Conv1D weights (--conv1d)\n", transposed);
    printf("%s %zu and copied %zu: from %s to %s\n", job->converter->done, counts[ND_CONVERTED],
           counts[ND_COPIED], nd_size_show(total_bytes(&job->in)).text,
           nd_size_show(total_bytes(&job->out)).text);
}

nd_status nd_rewrite_run(const nd_invocation *run, const nd_converter *converter)
{
    nd_rewrite job = {run, converter};
    nd_status st = plan(&job);
    nd_status_locate(&st, "%s", run->operands[0]);
    if (!st.code) {
        nd_progress_begin_task(total_bytes(&job.in));
        st = write_all(&job);
        nd_progress_erase();
    }
    if (!st.code) report(&job);
    nd_checkpoint_close(&job.in);
    nd_checkpoint_close(&job.out);
    free(job.fates);
    nd_progress_end_task();
    return st;
}
