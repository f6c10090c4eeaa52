#include "tests/api/harness/scratch.h"

#include <stdio.h>
#include <unistd.h>

#include "tests/support/check.h"

typedef struct chore_entry {
    void (*run)(void *);
    void *argument;
    struct chore_entry *earlier;
} chore_entry;

static chore_entry *latest_chore;
static char context[1024];

void at_case_end(void (*chore)(void *), void *argument)
{
    chore_entry *entry = malloc(sizeof *entry);
    if (!entry) give_up("out of memory");
    *entry = (chore_entry){chore, argument, latest_chore};
    latest_chore = entry;
}

/* A chore may add chores or fail the case, so each leaves the list before it runs. */
void run_chores(void)
{
    while (latest_chore) {
        const chore_entry entry = *latest_chore;
        free(latest_chore);
        latest_chore = entry.earlier;
        entry.run(entry.argument);
    }
}

void *scratch(size_t size)
{
    void *memory = calloc(size + 1, 1);
    if (!memory) give_up("no memory for %zu bytes", size);
    at_case_end(free, memory);
    return memory;
}

void *scratch_copy(const void *bytes, size_t size)
{
    void *copy = scratch(size);
    return size ? memcpy(copy, bytes, size) : copy;
}

char *text(const char *format, ...)
{
    char *printed = NULL;
    va_list values;
    va_start(values, format);
    const int length = vasprintf(&printed, format, values);
    va_end(values);
    if (length < 0) give_up("out of memory");
    at_case_end(free, printed);
    return printed;
}

char *repeated(const char *piece, size_t times)
{
    char *all = scratch(strlen(piece) * times), *end = all;
    for (size_t i = 0; i < times; i++)
        end = stpcpy(end, piece);
    return all;
}

void set_context(const char *description)
{
    snprintf(context, sizeof context, "%s", description);
}

void give_up(const char *format, ...)
{
    char message[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    print_error("ERROR: %s\n", message);
    print_error("  after %s\n", context);
    fail();
    abort();
}

int patience(void)
{
    return getenv("NUMD_TEST_WRAPPER") ? 300 : 30;
}

void pause_until(double deadline, const char *awaited)
{
    if (nd_now() > deadline) give_up("waited in vain for %s", awaited);
    usleep(2000);
}
