#include "server/access/files.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "common/parse.h"

#define LARGEST_FILE (4 * ND_MIB)

nd_status nd_read_small_file(const char *path, nd_text *out)
{
    FILE *file = fopen(path, "re");
    if (!file) return nd_fail(ND_BAD_ARGUMENT, "cannot open it: %s", strerror(errno));
    char piece[4096];
    size_t length = sizeof piece;
    while (length == sizeof piece && out->length <= LARGEST_FILE && !out->failed) {
        length = fread(piece, 1, sizeof piece, file);
        nd_text_append(out, piece, length);
    }
    nd_status st = nd_text_status(out);
    if (ferror(file)) st = nd_fail(ND_BAD_ARGUMENT, "cannot read it: %s", strerror(errno));
    if (out->length > LARGEST_FILE)
        st = nd_fail(ND_BAD_ARGUMENT, "it is longer than %s", nd_size_show(LARGEST_FILE).text);
    fclose(file);
    return st;
}

/* kind is how the label of the wanted block ends. */
static nd_status read_pem(const char *flag, const char *path, const char *kind, nd_text *out)
{
    char mark[32];
    snprintf(mark, sizeof mark, " %s-----", kind);
    nd_status st = nd_read_small_file(path, out);
    if (!st.code && (!out->length || !strstr(out->data, mark)))
        st = nd_fail(ND_BAD_ARGUMENT, "it holds no %s in PEM format", kind);
    nd_status_locate(&st, "%s %s", flag, path);
    return st;
}

nd_status nd_tls_read(const char *certificate, const char *key, nd_tls *out)
{
    *out = (nd_tls){0};
    if (!certificate && !key) return nd_ok();
    if (!certificate || !key)
        return nd_fail(ND_BAD_ARGUMENT, "--tls-cert and --tls-key need each other");
    ND_TRY(read_pem("--tls-cert", certificate, "CERTIFICATE", &out->certificate));
    return read_pem("--tls-key", key, "PRIVATE KEY", &out->key);
}

void nd_tls_free(nd_tls *tls)
{
    nd_text_free(&tls->certificate);
    nd_text_free(&tls->key);
}
