/* The status page. It holds no data, and so needs no token: its script reads /metrics. */
#include <stdio.h>
#include <string.h>

#include "server/http/embed.h"
#include "server/http/route.h"

ND_EMBED(nd_status_page, "status.html");

#define NONCE_MARK "{nonce}"

/* The page may run its own script and style and call its own origin. It may do nothing else, and
 * cannot even turn a string into markup. */
#define POLICY                                                                                     \
    "default-src 'none';script-src 'nonce-%s';style-src 'nonce-%s';connect-src 'self';"            \
    "img-src data:;base-uri 'none';form-action 'none';frame-ancestors 'none';"                     \
    "require-trusted-types-for 'script'"

static nd_status answer_page(nd_request *request)
{
    nd_reply *reply = &request->reply;
    char nonce[2 * sizeof(nd_id)];
    snprintf(nonce, sizeof nonce, "%s%s", nd_id_new().text, nd_id_new().text);

    const char *rest = nd_status_page;
    for (const char *mark; (mark = strstr(rest, NONCE_MARK)); rest = mark + strlen(NONCE_MARK))
        nd_text_print(&reply->json, "%.*s%s", (int)(mark - rest), rest, nonce);
    nd_text_append(&reply->json, rest, strlen(rest));

    reply->media_type = "text/html; charset=utf-8";
    nd_reply_header(reply, "Content-Security-Policy", POLICY, nonce, nonce);
    nd_reply_header(reply, "X-Content-Type-Options", "nosniff");
    nd_reply_header(reply, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    return nd_text_status(&reply->json);
}

const nd_route nd_status_routes[] = {
    {"GET", "/", answer_page, .ordering = ND_PROBE},
    {0},
};
