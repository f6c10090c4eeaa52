#include "clients/cli/checkpoint/rewrite.h"

#include <stdlib.h>

#include "clients/cli/progress.h"
#include "common/parse.h"

#define COPY_BYTES (4 * ND_MIB)

nd_status nd_rewrite_each(nd_rewrite *job, nd_rewrite_visitor *visit)
{
    for (size_t i = 0; i < job->in.count; i++) {
        nd_status st = visit(job, &job->in.tensors[i]);
        nd_status_locate(&st, "tensor \"%.200s\"", job->in.tensors[i].name);
        if (st.code) return st;
    }
    return nd_ok();
}

void nd_rewrite_note_weight(nd_rewrite *job, const char *name, const nd_shape *shape)
{
    const nd_conv1d_sign sign = nd_conv1d_sign_of(&job->in, name, shape);
    job->sign = ND_MAX(job->sign, sign);
}

nd_status nd_rewrite_settle_conv1d(nd_rewrite *job)
{
    const nd_choice told = job->run->options->conv1d;
    job->conv1d = told != ND_DETECT ? told == ND_YES
                  : job->kind       ? job->kind->conv1d
                                    : job->sign == ND_CONV1D;
    if (job->kind && job->conv1d != job->kind->conv1d)
        return nd_fail(ND_BAD_ARGUMENT, "--conv1d is wrong for a %s model; leave it out",
                       nd_model_type(job->config));
    if (job->kind || told != ND_DETECT || job->sign != ND_EITHER) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "without a whole block, nothing shows whether its layers are "
                                    "GPT-2's transposed Conv1D; say --conv1d yes or no");
}

bool nd_rewrite_transposes(const nd_rewrite *job, const char *name)
{
    return job->conv1d && nd_has_conv1d_name(name);
}

nd_status nd_transpose(numd_tensor *matrix)
{
    numd_tensor view = {matrix->dtype, 2, {matrix->shape[1], matrix->shape[0]}, matrix->data};
    ND_TRY(nd_tensor_from_column_major(&view));
    *matrix = view;
    return nd_ok();
}

nd_status nd_rewrite_writing(const nd_rewrite *job, nd_status st)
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
    return nd_rewrite_writing(job,
                              nd_checkpoint_write(&job->out, place->offset, tensor->data, bytes));
}

/* ---- The steps ---- */

nd_status nd_rewrite_plan(nd_rewrite *job)
{
    job->fates = calloc(job->in.count + 1, sizeof *job->fates);
    if (!job->fates) return nd_no_host_memory();
    ND_TRY(job->converter->plan(job));
    for (size_t i = 0; i < job->in.count; i++)
        if (job->fates[i] == ND_COPIED)
            ND_TRY(nd_checkpoint_declare_copy(&job->out, &job->in.tensors[i]));
    return nd_checkpoint_sort(&job->out);
}

static nd_status copy(nd_rewrite *job, const nd_stored *from)
{
    static char piece[COPY_BYTES];
    const nd_stored *to = nd_checkpoint_find(&job->out, nd_key_of(from->name, ""));
    const uint64_t bytes = nd_spec_bytes(&from->spec);
    for (uint64_t at = 0; at < bytes; at += sizeof piece) {
        const size_t length = ND_MIN(bytes - at, sizeof piece);
        ND_TRY(nd_checkpoint_read(&job->in, from, at, piece, length));
        ND_TRY(nd_rewrite_writing(job,
                                  nd_checkpoint_write(&job->out, to->offset + at, piece, length)));
        ND_TRY(nd_progress_advance(length));
    }
    return nd_ok();
}

static nd_status carry_over(nd_rewrite *job, const nd_stored *tensor)
{
    const nd_fate fate = *nd_fate_of(job, tensor);
    if (tensor->shard != job->shard) return nd_ok();
    if (fate == ND_COPIED) return copy(job, tensor);
    if (fate == ND_CONVERTED) ND_TRY(job->converter->convert(job, tensor));
    return nd_progress_advance(nd_spec_bytes(&tensor->spec));
}

nd_status nd_rewrite_shard(nd_rewrite *job, size_t shard, const char *path)
{
    const cJSON *metadata = job->in.shards[shard].header.metadata;
    job->shard = shard;
    ND_TRY(nd_rewrite_writing(job, nd_checkpoint_begin(&job->out, shard, path, metadata)));
    ND_TRY(nd_rewrite_each(job, carry_over));
    return nd_rewrite_writing(job, nd_checkpoint_commit(&job->out));
}

void nd_rewrite_report(const nd_rewrite *job)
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
           counts[ND_COPIED], nd_size_show(nd_checkpoint_bytes(&job->in)).text,
           nd_size_show(nd_checkpoint_bytes(&job->out)).text);
}
