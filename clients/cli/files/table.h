/* Delimited text, read in steps: dialect.c finds how it is written, layout.c where in it the
 * numbers are, asides.c whether the other lines can be left out, and table.c reads the rows. row.c
 * splits a line for all of them. A step that could go two ways is settled by an option, by the rest
 * of the file or by what the command needs. Failing those, the file is refused. */
#pragma once

#include "clients/cli/files/cell.h"
#include "clients/cli/files/files.h"

/* The caller ends *out with numd_tensor_free, whatever the outcome. */
nd_status nd_table_read(nd_span text, const nd_read_options *options, numd_tensor *out);

typedef struct {
    const nd_read_options *options;
    nd_span text;
    nd_line *lines; /* all but the blank ones, the empty rows and the comments */
    size_t line_count;

    char separator, decimal;
    size_t decimal_line; /* the number of the line that settled the decimal mark, or 0 */

    size_t margin;     /* empty fields that every row starts with */
    size_t width;      /* fields in a row after those, its label included */
    size_t first, end; /* the lines that are rows of data */
    bool has_header;   /* the line before the first names the columns */
    bool labelled;
} nd_table;

static inline size_t nd_table_row_count(const nd_table *table)
{
    return table->end - table->first;
}

/* Whether the rows are as many as the command needs. False if it needs no particular number. */
static inline bool nd_table_fits(const nd_table *table)
{
    const nd_read_options *options = table->options;
    return nd_table_row_count(table) ==
           (options->square ? table->width - table->labelled : (size_t)options->rows);
}

/* A line's fields past the margin. */
typedef struct {
    size_t fields;
    size_t width;    /* how many are left without the empty ones at the end */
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

static inline bool nd_field_is_name(nd_field field)
{
    return nd_span_length(field.text) && !nd_cell_resembles_number(field.text);
}

/* How many lines tell what the rows are like. */
#define ND_SAMPLED_LINES 64

/* Whether the line starts as a comment does. It may still be a row, such as "% change,2,3". */
bool nd_line_is_marked(nd_line line);

void nd_table_find_separator(nd_table *table);
/* Takes the marked lines that cannot be rows out of table->lines. */
void nd_table_drop_comments(nd_table *table);
nd_status nd_table_find_layout(nd_table *table);
/* Refuses a line that the layout leaves out, if it could hold data. It may add the line to the rows
 * instead, so that reading it says what is wrong with it. */
nd_status nd_table_check_asides(nd_table *table);
nd_status nd_table_find_decimal(nd_table *table);

/* Both take a format and its values, and say which of table->lines they are about. */
void nd_table_warn(const nd_table *table, size_t line, const char *format, ...) ND_PRINTF(3);
#define nd_table_refuse(table, line, format, ...)                                                  \
    nd_fail(ND_BAD_REQUEST, "line %zu: " format, (table)->lines[line].number, ##__VA_ARGS__)
