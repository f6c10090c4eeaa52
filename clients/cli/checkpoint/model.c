/* Finds a model's shards and config from a file or a folder, and writes the output as the same. */
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>

#include "clients/cli/checkpoint/config.h"
#include "clients/cli/checkpoint/folder.h"
#include "clients/cli/progress.h"

#define WEIGHTS_FILE "model.safetensors"
#define INDEX_FILE WEIGHTS_FILE ".index.json"

typedef struct {
    nd_rewrite job;
    const char *input, *output;
    bool is_folder;
    cJSON *config, *new_config; /* the input's and the output's; either may be NULL */
    bool writes_config;

    /* For a folder. */
    cJSON *index;       /* NULL if the model is one file */
    cJSON *shard_names; /* these three are lists of strings */
    cJSON *companions, *weights;
    nd_folder_draft draft;
} model;

nd_status nd_command_rewrite_check(const nd_invocation *run)
{
    const char *command = run->options->words[0], *output = run->options->output;
    struct stat input;
    if (!output || !output[0])
        return nd_fail(ND_BAD_REQUEST, "%s needs -o FOLDER or -o FILE.safetensors", command);
    if (stat(run->operands[0], &input)) return nd_ok(); /* opening it gives the reason */
    const bool to_file = nd_file_kind_of(output) == ND_FILE_SAFETENSORS;
    if (to_file != S_ISDIR(input.st_mode)) return nd_ok();
    return nd_fail(ND_BAD_REQUEST, "%s of a %s", command,
                   to_file ? "folder needs -o FOLDER"
                           : "file needs -o FILE.safetensors; a model's folder gives a folder");
}

static nd_path folder_of(const char *file)
{
    nd_path copy, folder;
    snprintf(copy.text, sizeof copy.text, "%s", file);
    snprintf(folder.text, sizeof folder.text, "%s", dirname(copy.text));
    return folder;
}

static const char *name_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static nd_status read_document(const char *folder, const char *name, cJSON **out)
{
    nd_status st = nd_document_read(nd_path_in(folder, name).text, out);
    nd_status_locate(&st, "%s", name);
    return st;
}

static bool lists(const cJSON *names, const char *name)
{
    for (const cJSON *item = names->child; item; item = item->next)
        if (!strcmp(item->valuestring, name)) return true;
    return false;
}

static nd_status plan(model *m)
{
    m->job.config = m->config;
    m->job.kind = nd_kind_of(m->config);
    ND_TRY(nd_rewrite_plan(&m->job));
    if (!m->config) return nd_ok();
    m->new_config = cJSON_Duplicate(m->config, true);
    return m->new_config ? m->job.converter->configure(&m->job, m->new_config)
                         : nd_no_host_memory();
}

/* ---- A file ---- */

static nd_status open_file(model *m)
{
    ND_TRY(nd_checkpoint_open(m->input, &m->job.in));
    /* Quantizing loses bits, and the input may be the only copy that has them. */
    if (nd_same_file(m->input, m->output))
        return nd_fail(ND_BAD_ARGUMENT, "-o names this same file; give the output another name");
    ND_TRY(read_document(folder_of(m->input).text, ND_CONFIG_FILE, &m->config));
    if (!nd_model_type(m->config)) { /* other programs use that file name too */
        cJSON_Delete(m->config);
        m->config = NULL;
    } else if (nd_name_matches(name_of(m->input), "*-[0-9]*-of-*[0-9].safetensors") &&
               !nd_name_matches(m->input, "*-of-00001.safetensors")) {
        return nd_fail(ND_BAD_ARGUMENT, "this is one shard of a model; give its folder instead, "
                                        "and a folder to -o");
    }
    return nd_ok();
}

/* A config that is already beside the output keeps all but its quantization settings. */
static nd_status adopt_config(model *m, const char *folder, const cJSON *theirs)
{
    const char *difference = nd_config_difference(m->config, theirs);
    if (difference)
        return nd_fail(ND_BAD_ARGUMENT,
                       "the " ND_CONFIG_FILE " there differs from this model's in \"%.60s\"; give "
                       "the output a folder of its own",
                       difference);
    cJSON_Delete(m->new_config);
    if (!(m->new_config = cJSON_Duplicate(theirs, true))) return nd_no_host_memory();
    ND_TRY(m->job.converter->configure(&m->job, m->new_config));
    m->writes_config = !cJSON_Compare(m->new_config, theirs, true);

    const nd_path path = nd_path_in(folder, ND_CONFIG_FILE);
    struct stat about;
    if (lstat(path.text, &about)) return nd_system_failure();
    const nd_path source = nd_path_in(folder_of(m->input).text, ND_CONFIG_FILE);
    if (!m->writes_config || (S_ISREG(about.st_mode) && !nd_same_file(path.text, source.text)))
        return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "the " ND_CONFIG_FILE " there is the input's own, or a link; "
                                    "give the output a folder of its own");
}

/* A folder's config describes the file that from_pretrained looks for, and no other. */
static nd_status place_config(model *m, const char *folder)
{
    m->writes_config = m->config && !strcmp(name_of(m->output), WEIGHTS_FILE);
    if (!m->writes_config) return nd_ok();
    cJSON *theirs;
    ND_TRY(read_document(folder, ND_CONFIG_FILE, &theirs));
    const nd_status st = theirs ? adopt_config(m, folder, theirs) : nd_ok();
    cJSON_Delete(theirs);
    return st;
}

static nd_status write_file(model *m)
{
    const nd_path folder = folder_of(m->output), config = nd_path_in(folder.text, ND_CONFIG_FILE);
    ND_TRY(nd_rewrite_writing(&m->job, place_config(m, folder.text)));
    ND_TRY(nd_rewrite_shard(&m->job, 0, m->output));
    if (!m->writes_config) return nd_ok();
    nd_status st = nd_document_write(config.text, m->new_config);
    nd_status_locate(&st, "cannot write %s", config.text);
    return st;
}

static nd_status report_config(const model *m)
{
    const cJSON *settings = nd_member(m->new_config, ND_QUANTIZATION_KEY);
    const char *warning = m->job.converter->without_config;
    if (!m->config && warning) {
        nd_warn("%s", warning);
    } else if (m->writes_config) {
        printf("wrote %s\n", nd_path_in(folder_of(m->output).text, ND_CONFIG_FILE).text);
    } else if (settings && strcmp(name_of(m->output), WEIGHTS_FILE)) {
        nd_text text = {0};
        const nd_status st = nd_document_print(settings, &text);
        if (!st.code)
            printf("to load it as a folder's " WEIGHTS_FILE ", add this to its " ND_CONFIG_FILE
                   ":\n\"" ND_QUANTIZATION_KEY "\": %s\n",
                   text.data);
        nd_text_free(&text);
        return st;
    }
    return nd_ok();
}

/* ---- A folder ---- */

static nd_status open_shard(model *m, const char *name)
{
    if (lists(m->shard_names, name)) return nd_ok();
    if (!cJSON_AddItemToArray(m->shard_names, cJSON_CreateString(name))) return nd_no_host_memory();
    nd_status st = nd_checkpoint_open(nd_path_in(m->input, name).text, &m->job.in);
    nd_status_locate(&st, "%.200s", name);
    return st;
}

static nd_status open_indexed_shards(model *m)
{
    ND_TRY(read_document(m->input, INDEX_FILE, &m->index));
    if (!m->index)
        return nd_fail(ND_BAD_ARGUMENT,
                       "this folder has neither " WEIGHTS_FILE " nor " INDEX_FILE
                       "; save_pretrained writes them for a model in another format");
    const cJSON *map = nd_member(m->index, "weight_map");
    if (!cJSON_IsObject(map) || !map->child)
        return nd_fail(ND_BAD_ARGUMENT, INDEX_FILE " has no weight_map");
    for (const cJSON *entry = map->child; entry; entry = entry->next) {
        /* The output takes the same name, which must not lead out of its folder. */
        const char *name = cJSON_GetStringValue(entry);
        if (!name || strchr(name, '/') || !nd_name_matches(name, "*.safetensors"))
            return nd_fail(ND_BAD_ARGUMENT,
                           INDEX_FILE " gives no safetensors file of this folder for \"%.200s\"",
                           entry->string);
        ND_TRY(open_shard(m, name));
    }
    for (const cJSON *entry = map->child; entry; entry = entry->next)
        if (!nd_checkpoint_find(&m->job.in, nd_key_of(entry->string, "")))
            return nd_fail(ND_BAD_ARGUMENT, INDEX_FILE " lists \"%.200s\", which no shard has",
                           entry->string);
    return nd_ok();
}

static nd_status open_folder(model *m)
{
    m->shard_names = cJSON_CreateArray();
    m->companions = cJSON_CreateArray();
    m->weights = cJSON_CreateArray();
    if (!m->shard_names || !m->companions || !m->weights) return nd_no_host_memory();
    ND_TRY(read_document(m->input, ND_CONFIG_FILE, &m->config));
    if (!nd_model_type(m->config))
        return nd_fail(ND_BAD_ARGUMENT, "this folder has no " ND_CONFIG_FILE " with a model_type; "
                                        "give a model's folder, or one safetensors file");
    /* The survey comes before the draft, which may lie inside this folder. */
    ND_TRY(nd_folder_survey(m->input, m->companions, m->weights));
    /* transformers too prefers the single file. */
    return lists(m->weights, WEIGHTS_FILE) ? open_shard(m, WEIGHTS_FILE) : open_indexed_shards(m);
}

static nd_status update_index(model *m)
{
    const nd_checkpoint *out = &m->job.out;
    cJSON *map = cJSON_CreateObject();
    ND_TRY(nd_member_set(m->index, "weight_map", map));
    for (size_t i = 0; i < out->count; i++) {
        const cJSON *shard = cJSON_GetArrayItem(m->shard_names, (int)out->tensors[i].shard);
        if (!cJSON_AddStringToObject(map, out->tensors[i].name, shard->valuestring))
            return nd_no_host_memory();
    }
    if (!cJSON_IsObject(nd_member(m->index, "metadata")))
        ND_TRY(nd_member_set(m->index, "metadata", cJSON_CreateObject()));
    char size[24];
    snprintf(size, sizeof size, "%" PRIu64, nd_checkpoint_bytes(out));
    return nd_member_set(nd_member(m->index, "metadata"), "total_size", cJSON_CreateRaw(size));
}

static nd_status write_companions(model *m)
{
    for (const cJSON *file = m->companions->child; file; file = file->next) {
        if (!strcmp(file->valuestring, ND_CONFIG_FILE)) continue;
        nd_status st = nd_folder_copy(&m->draft, m->input, file->valuestring);
        nd_status_locate(&st, "copying %.200s", file->valuestring);
        if (st.code) return st;
    }
    ND_TRY(nd_document_write(nd_path_in(m->draft.path, ND_CONFIG_FILE).text, m->new_config));
    if (!m->index) return nd_ok();
    ND_TRY(update_index(m));
    return nd_document_write(nd_path_in(m->draft.path, INDEX_FILE).text, m->index);
}

static nd_status write_folder(model *m)
{
    nd_rewrite *job = &m->job;
    ND_TRY(nd_rewrite_writing(job, nd_folder_open(m->output, &m->draft)));
    ND_TRY(nd_rewrite_writing(job, write_companions(m)));
    size_t shard = 0;
    for (const cJSON *name = m->shard_names->child; name; name = name->next)
        ND_TRY(nd_rewrite_shard(job, shard++, nd_path_in(m->draft.path, name->valuestring).text));
    return nd_rewrite_writing(job, nd_folder_commit(&m->draft));
}

static void report_left_out(const model *m)
{
    for (const cJSON *item = m->weights->child; item; item = item->next) {
        const char *name = item->valuestring;
        if (!lists(m->shard_names, name) && !(m->index && !strcmp(name, INDEX_FILE)))
            printf("left out %s (other weights)\n", name);
    }
}

/* ---- Either ---- */

static nd_status convert(model *m)
{
    nd_status st = m->is_folder ? open_folder(m) : open_file(m);
    if (!st.code) st = plan(m);
    nd_status_locate(&st, "%s", m->input);
    if (st.code) return st;

    nd_progress_begin_task(nd_checkpoint_bytes(&m->job.in));
    st = m->is_folder ? write_folder(m) : write_file(m);
    nd_progress_erase();
    if (st.code) return st;

    nd_rewrite_report(&m->job);
    if (!m->is_folder) return report_config(m);
    report_left_out(m);
    return nd_ok();
}

nd_status nd_rewrite_run(const nd_invocation *run, const nd_converter *converter)
{
    const char *input = run->operands[0];
    model m = {{run, converter}, input, run->options->output, nd_is_folder(input)};
    const nd_status st = convert(&m);
    nd_checkpoint_close(&m.job.in);
    nd_checkpoint_close(&m.job.out);
    nd_folder_discard(&m.draft);
    free(m.job.fates);
    cJSON *const owned[] = {m.config,      m.new_config, m.index,
                            m.shard_names, m.companions, m.weights};
    for (size_t i = 0; i < ND_COUNT(owned); i++)
        cJSON_Delete(owned[i]);
    nd_progress_end_task();
    return st;
}
