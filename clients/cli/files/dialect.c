/* How a table is written: its separator and its decimal mark. */
#include <ctype.h>

#include "clients/cli/files/table.h"

static bool holds(nd_span text, char c)
{
    return memchr(text.start, c, nd_span_length(text)) != NULL;
}

/* How many numbers a separator finds in the sampled lines that it splits into rows. */
static size_t votes_for(nd_table table, char separator)
{
    table.separator = separator;
    const bool also_decimal = separator == table.options->decimal;
    size_t votes = 0;
    for (size_t i = table.line_count - ND_MIN(table.line_count, ND_SAMPLED_LINES);
         i < table.line_count; i++) {
        if (nd_line_is_marked(table.lines[i])) continue;
        if (also_decimal && !holds(table.lines[i].text, '"')) continue;
        const nd_row row = nd_table_row(&table, i);
        if (nd_row_is_numeric(&row) && row.width > 1) votes += row.numbers;
    }
    return votes;
}

void nd_table_find_separator(nd_table *table)
{
    /* On a tie the earlier wins: those that turn up inside fields come last. */
    static const char candidates[] = "\t;|, ";
    size_t most = 0;
    for (const char *c = candidates; *c; c++) {
        const size_t votes = votes_for(*table, *c);
        if (votes > most) table->separator = *c;
        most = ND_MAX(most, votes);
    }
    /* One column with separators after it, or rows that all hold something other than numbers. */
    size_t end = table->line_count;
    while (end > 1 && nd_line_is_marked(table->lines[end - 1]))
        end--;
    const nd_span last = table->lines[end - 1].text;
    for (const char *c = candidates; *c && !table->separator; c++)
        if (*c != table->options->decimal && holds(nd_span_trim(last), *c)) table->separator = *c;
    if (!table->separator) table->separator = '\t';
}

/* Whether each row is digits, a comma and digits, which is also one number with a decimal comma.
 * *padded is a row like "1,05", which two numbers would not be, or end if there is none. */
static bool could_be_one_column(const nd_table *table, size_t *padded)
{
    *padded = table->end;
    if (table->separator != ',' || table->width != 2 || table->labelled) return false;
    if (table->has_header && nd_table_row(table, table->first - 1).width == 2) return false;
    for (size_t i = table->first; i < table->end; i++) {
        const nd_span text = nd_span_trim(table->lines[i].text);
        const char *comma = memchr(text.start, ',', nd_span_length(text));
        if (!comma || !nd_cell_fits(text, ',')) return false;
        if (comma[1] == '0' && comma + 2 < text.end && isdigit((unsigned char)comma[2]))
            *padded = ND_MIN(*padded, i);
    }
    return true;
}

static nd_status check_commas(const nd_table *table)
{
    const nd_read_options *options = table->options;
    size_t padded;
    if (options->separator || options->square || !could_be_one_column(table, &padded))
        return nd_ok();
    const size_t rows = nd_table_row_count(table);
    if (options->rows && !nd_table_fits(table)) return nd_ok(); /* one column would not fit */
    /* A right-hand side is most often one column, and so is a table with one name above it. */
    const bool one_name =
        rows != 2 && table->first && nd_table_row(table, table->first - 1).fields == 1;
    if (padded == table->end && (options->right_side || one_name)) padded = table->first;
    if (padded < table->end)
        return nd_table_refuse(table, padded,
                               "\"%.*s\" could be one number or two; say --decimal comma or "
                               "--decimal point",
                               ND_SPAN_TEXT(table->lines[padded].text));
    if (rows != 2)
        nd_table_warn(table, table->first,
                      "read \"%.*s\" as two numbers; if it is one, say --decimal comma",
                      ND_SPAN_TEXT(table->lines[table->first].text));
    return nd_ok();
}

/* A field like 1.234 or 1,234 fits both marks. It is taken as a fraction only where that is the
 * custom: a comma between semicolons, and a point anywhere else. */
nd_status nd_table_find_decimal(nd_table *table)
{
    table->decimal = table->options->decimal;
    if (table->decimal) return nd_ok();
    ND_TRY(check_commas(table));

    table->decimal = table->separator == ';' ? ',' : '.';
    nd_line doubt = {0};
    for (size_t i = table->first; i < table->end; i++) {
        nd_span rest = nd_table_fields(table, i);
        nd_field field;
        if (table->labelled) nd_field_next(&rest, table->separator, &field);
        while (nd_field_next(&rest, table->separator, &field)) {
            const bool point = nd_cell_fits(field.text, '.'), comma = nd_cell_fits(field.text, ',');
            if (point != comma) {
                table->decimal = point ? '.' : ',';
                table->decimal_line = table->lines[i].number;
                return nd_ok();
            }
            if (point && !doubt.number && holds(field.text, table->decimal == '.' ? ',' : '.'))
                doubt = (nd_line){field.text, table->lines[i].number};
        }
    }
    if (!doubt.number) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "line %zu: \"%.*s\" could be a fraction or be grouped in thousands; say "
                   "--decimal point or --decimal comma",
                   doubt.number, ND_SPAN_TEXT(doubt.text));
}
