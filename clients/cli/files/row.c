/* What every step of reading a table does with one of its lines: split it, or warn about it. */
#include <stdarg.h>

#include "clients/cli/files/table.h"

nd_span nd_table_fields(const nd_table *table, size_t line)
{
    nd_span rest = table->lines[line].text;
    nd_field field;
    for (size_t i = 0; i < table->margin; i++)
        nd_field_next(&rest, table->separator, &field);
    return rest;
}

nd_row nd_table_row(const nd_table *table, size_t line)
{
    nd_span rest = nd_table_fields(table, line);
    nd_row row = {0};
    nd_field field;
    for (size_t column = 0; nd_field_next(&rest, table->separator, &field); column++) {
        if (column == 0) row.head = field;
        row.fields++;
        if (!nd_span_length(field.text)) continue;
        row.width = column + 1;
        if (nd_cell_is_number(field.text)) {
            row.numbers++;
        } else {
            row.doubtful += nd_cell_resembles_number(field.text);
            row.words += column > 0;
        }
    }
    return row;
}

void nd_table_warn(const nd_table *table, size_t line, const char *format, ...)
{
    char message[256];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    nd_text_print(table->options->warnings, "line %zu: %s\n", table->lines[line].number, message);
}
