#include "server/settings.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"
#include "common/shape.h"
#include "server/http/listener.h"

typedef enum { SWITCH, TEXT, SIZE, NUMBER } setting_kind;

typedef struct {
    const char *flag;
    const char *placeholder;
    setting_kind kind;
    size_t offset;
    const char *fallback; /* as it would be typed, or NULL */
    const char *doc;
    uint64_t min, max; /* of a NUMBER, or of a SIZE that may be 0 */
} setting;

#define AT(member) offsetof(nd_settings, member)

// clang-format off
static const setting settings[] = {
    {"--listen", "ADDRESS", TEXT, AT(listen), "127.0.0.1:7878",
     "HOST:PORT or unix:PATH; port 0 picks a free one"},
    {"--insecure", "", SWITCH, AT(insecure), NULL,
     "without tokens, allow any address to listen on and any Host"},
    {"--config", "FILE", TEXT, AT(config), NULL,
     "clients' tokens, roles, quotas and priorities; reread at SIGHUP"},
    {"--tls-cert", "FILE", TEXT, AT(tls_cert), NULL, "serve HTTPS with this PEM certificate chain"},
    {"--tls-key", "FILE", TEXT, AT(tls_key), NULL, "and this unencrypted PEM key"},
    {"--log-requests", "", SWITCH, AT(log_requests), NULL, "write a line for each request to stderr"},
    {"--map-socket", "PATH", TEXT, AT(map_socket), NULL,
     "where processes get buffers to map (a new abstract name)"},
    {"--backend", "NAME", TEXT, AT(backend), "auto",
     "cuda, cpu, or auto for the GPU if there is one"},
    {"--device", "N", NUMBER, AT(device), "0", "which GPU", 0, 1023},
    {"--state-dir", "DIR", TEXT, AT(state_dir), NULL,
     "for snapshots, or none (a folder under ~/.local/state/numd; none for port 0)"},
    {"--snapshot-interval", "SECONDS", NUMBER, AT(snapshot_interval), "300",
     "between saves of the clients and runs that have changed; 0 for none", 0, INT32_MAX},
    {"--memory", "SIZE", SIZE, AT(limits.memory), NULL,
     "for all clients' tensors (the GPU's less 1GiB; on the CPU, half the host's)"},
    {"--host-memory", "SIZE", SIZE, AT(limits.host_memory), NULL,
     "for requests, records, paged state and checkpoints (a quarter of the host's)"},
    {"--disk-quota", "SIZE", SIZE, AT(limits.disk_quota), NULL,
     "for each client's checkpoints (half of the room on the disk at the start)"},
    {"--max-body", "SIZE", SIZE, AT(limits.max_body), "64GiB", "of a binary body"},
    {"--max-json", "SIZE", SIZE, AT(limits.max_json), "256MiB", "of a JSON body or reply"},
    {"--max-structure", "SIZE", SIZE, AT(limits.max_structure), "16MiB",
     "of JSON other than number arrays, and of a binary header"},
    {"--max-nesting", "N", NUMBER, AT(limits.max_nesting), "32", "depth of JSON", 1, 200},
    {"--max-dimensions", "N", NUMBER, AT(limits.max_dimensions), "8",
     "of a tensor", 0, ND_MAX_RANK},
    {"--max-host-call", "SIZE", SIZE, AT(limits.max_host_call), "64KiB",
     "of a call that names no buffer, for the host to compute it; 0 for none", 0, ND_MIB},
    {"--max-buffers", "N", NUMBER, AT(limits.max_buffers), "100000",
     "for each client", 1, INT32_MAX},
    {"--max-jobs", "N", NUMBER, AT(limits.max_jobs), "1024", "for each client", 1, 1 << 20},
    {"--job-ttl", "SECONDS", NUMBER, AT(limits.job_ttl), "600",
     "for which a finished job is kept", 1, INT32_MAX},
    {"--max-clients", "N", NUMBER, AT(limits.max_clients), "256",
     "that hold anything", 1, 1 << 16},
    {"--max-connections", "N", NUMBER, AT(limits.max_connections), "1024", "in all", 1, 1 << 20},
    {"--max-client-connections", "N", NUMBER, AT(limits.max_client_connections), "128",
     "requests that one client may have open, and connections that it may keep", 1, 1 << 20},
    {"--header-timeout", "SECONDS", NUMBER, AT(limits.header_timeout), "10",
     "for a request's headers", 1, INT32_MAX},
    {"--min-rate", "SIZE", SIZE, AT(limits.min_rate), "64KiB",
     "a second, at which a body is sent or a reply read"},
    {"--rate-window", "SECONDS", NUMBER, AT(limits.rate_window), "60",
     "over which that rate is taken", 1, INT32_MAX},
    {"--owner-timeout", "SECONDS", NUMBER, AT(limits.owner_timeout), "25",
     "of silence, after which others may take a trainer's run", 1, INT32_MAX},
    {"--owner-ttl", "SECONDS", NUMBER, AT(limits.owner_ttl), "3600",
     "for which a silent trainer then keeps its memory", 0, INT32_MAX},
    {"--help", "", SWITCH, AT(help), NULL, "print this"},
    {"--version", "", SWITCH, AT(version), NULL, "print the version"},
};
// clang-format on

static nd_status parse_number(const setting *row, const char *text, uint64_t *out)
{
    int64_t number;
    ND_TRY(nd_parse_integer(text, &number));
    if (number < (int64_t)row->min || number > (int64_t)row->max)
        return nd_fail(ND_BAD_ARGUMENT, "%s is not between %" PRIu64 " and %" PRIu64, text,
                       row->min, row->max);
    *out = (uint64_t)number;
    return nd_ok();
}

static nd_status parse_limit(const setting *row, const char *text, uint64_t *out)
{
    ND_TRY(nd_parse_size(text, out));
    if (row->max && *out > row->max)
        return nd_fail(ND_BAD_ARGUMENT, "%s is more than %s", text, nd_size_show(row->max).text);
    return *out || row->max ? nd_ok() : nd_fail(ND_BAD_ARGUMENT, "a size of 0 would allow nothing");
}

/* source is the flag or variable to blame. */
static nd_status apply(const setting *row, const char *source, const char *text, nd_settings *out)
{
    void *member = (char *)out + row->offset;
    nd_status st = nd_ok();
    switch (row->kind) {
    case SWITCH: st = nd_parse_bool(text, member); break;
    case TEXT: *(const char **)member = text; break;
    case SIZE: st = parse_limit(row, text, member); break;
    case NUMBER: st = parse_number(row, text, member); break;
    }
    nd_status_locate(&st, "%s", source);
    return st;
}

static nd_status apply_variable(const setting *row, nd_settings *out)
{
    /* Images often set NUMD_VERSION for their own purposes. */
    if (row->offset == AT(help) || row->offset == AT(version)) return nd_ok();
    char variable[64];
    snprintf(variable, sizeof variable, "NUMD_%s", row->flag + strlen("--"));
    for (char *c = variable; *c; c++)
        *c = *c == '-' ? '_' : (char)toupper((unsigned char)*c);
    const char *text = getenv(variable);
    if (text && *text) return apply(row, variable, text, out);
    return row->fallback ? apply(row, row->flag, row->fallback, out) : nd_ok();
}

static nd_status find_flag(const char *word, const setting **out)
{
    char flag[64];
    if (!strcmp(word, "-h")) word = "--help";
    snprintf(flag, sizeof flag, "%.*s", (int)strcspn(word, "="), word);
    nd_nearest nearest = {.wanted = flag};
    for (size_t i = 0; i < ND_COUNT(settings); i++) {
        *out = &settings[i];
        if (!strcmp(flag, settings[i].flag)) return nd_ok();
        nd_nearest_offer(&nearest, settings[i].flag);
    }
    return nd_nearest_refuse(&nearest, ND_BAD_ARGUMENT, "flag");
}

nd_status nd_settings_read(int argc, char **argv, nd_settings *out)
{
    *out = (nd_settings){0};
    bool flagged[ND_COUNT(settings)] = {0}, asks_for_timer = getenv("NUMD_SNAPSHOT_INTERVAL");
    for (int i = 1; i < argc; i++) {
        const setting *row;
        ND_TRY(find_flag(argv[i], &row));
        const char *equals = strchr(argv[i], '=');
        const char *text = equals ? equals + 1 : row->kind == SWITCH ? "true" : argv[++i];
        if (!text) return nd_fail(ND_BAD_ARGUMENT, "%s needs a value", row->flag);
        ND_TRY(apply(row, row->flag, text, out));
        flagged[row - settings] = true;
        asks_for_timer |= row->offset == AT(snapshot_interval);
    }
    for (size_t i = 0; i < ND_COUNT(settings); i++)
        if (!flagged[i]) ND_TRY(apply_variable(&settings[i], out));

    if (asks_for_timer && out->snapshot_interval && !out->state_dir && nd_is_any_port(out->listen))
        return nd_fail(ND_BAD_ARGUMENT, "with port 0, --snapshot-interval needs --state-dir");
    if (out->tls_cert && !strncmp(out->listen, "unix:", strlen("unix:")))
        return nd_fail(ND_BAD_ARGUMENT, "--tls-cert is for HOST:PORT, not for a Unix socket");
    const char *backend = out->backend;
    if (strcmp(backend, "auto") && strcmp(backend, "cuda") && strcmp(backend, "cpu"))
        return nd_fail(ND_BAD_ARGUMENT, "--backend: \"%.40s\" is not auto, cuda or cpu", backend);
    return nd_ok();
}

void nd_settings_print_help(FILE *file)
{
    fprintf(file, "Usage: numd [FLAG]...\n"
                  "Keeps tensors on a GPU and computes on them for HTTP clients.\n\n");
    for (size_t i = 0; i < ND_COUNT(settings); i++) {
        const setting *row = &settings[i];
        const int width = fprintf(file, "  %s %s", row->flag, row->placeholder);
        fprintf(file, "%*s%s", ND_MAX(30 - width, 1), "", row->doc);
        fprintf(file, row->fallback ? " (%s)\n" : "\n", row->fallback);
    }
    fprintf(file, "\nA SIZE reads 4096, 512MiB or 8GB. Each setting is also a variable, such as\n"
                  "NUMD_MAX_BODY; flags win.\n");
}

void nd_settings_print_limits(const nd_limits *limits, nd_text *out)
{
    for (const setting *row = settings; row < settings + ND_COUNT(settings); row++) {
        if (row->offset < AT(limits) || row->offset >= AT(limits) + sizeof *limits) continue;
        const void *value = (const char *)limits + (row->offset - AT(limits));
        nd_text_item(out, "\"");
        for (const char *c = row->flag + strlen("--"); *c; c++)
            nd_text_append(out, *c == '-' ? "_" : c, 1);
        nd_text_print(out, "\": %" PRIu64, *(const uint64_t *)value);
    }
}
