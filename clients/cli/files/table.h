/* Delimited text, read in three steps: dialect.c finds how it is written, layout.c where in it the
 * numbers are, and table.c reads them. A step that could go two ways is settled by an option, by
 * the rest of the file or by what the command needs; failing those it warns or refuses. */
#pragma once

#include "clients/cli/files/cell.h"
#include "clients/cli/files/files.h"

/* The caller ends *out with numd_tensor_free, whatever the outcome. */
nd_status nd_table_read(nd_span text, const nd_read_options *options, numd_tensor *out);

typedef struct {
    const nd_read_options *options;
    nd_line *lines; /* all but the blank ones and comments */
    size_t line_count;

    char separator, decimal;
    size_t decimal_line; /* the number of the line that settled the decimal mark, or 0 */

    size_t margin;     /* empty fields that every row starts with */
    size_t width;      /* fields in a row after those, its label included */
    size_t first, end; /* the lines that are rows of data */
    bool has_header;   /* a line names each column, so their number is certain */
    bool labelled;
} nd_table;

/* A line's fields past the margin, leaving out the empty ones at its end. */
typedef struct {
    size_t width;
    nd_field head;   /* the first */
    size_t numbers;  /* how many are numbers */
    size_t doubtful; /* how many are not, but resemble them */
    size_t words;    /* how many after the first are neither numbers nor empty */
} nd_row;

nd_row nd_table_row(const nd_table *table, size_t line);
/* The line's fields past the margin, for nd_field_next. */
nd_span nd_table_fields(const nd_table *table, size_t line);

/* Numbers, after at most one label. */
static inline bool nd_row_is_numeric(const nd_row *row)
{
    return row->numbers > 0 && row->words == 0;
}

/* How many of the last lines tell what the rows are like. Titles and headers are at the top. */
#define ND_SAMPLED_LINES 64

void nd_table_find_separator(nd_table *table);
nd_status nd_table_find_layout(nd_table *table);
nd_status nd_table_find_decimal(nd_table *table);

/* Both take a format and its values, and say which of table->lines they are about. */
void nd_table_warn(const nd_table *table, size_t line, const char *format, ...) ND_PRINTF(3);
#define nd_table_refuse(table, line, format, ...)                                                  \
    nd_fail(ND_BAD_REQUEST, "line %zu: " format, (table)->lines[line].number, ##__VA_ARGS__)
