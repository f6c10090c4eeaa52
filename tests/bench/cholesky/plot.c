#include "tests/bench/cholesky/plot.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* In pixels. */
enum { WIDTH = 720, LEFT = 90, RIGHT = 50, TOP = 64, BOTTOM = 30, ROW = 30, BAR = 12 };

static const struct {
    const char *name, *colour;
} modes[] = {{"full", "#1f5fa8"}, {"fast", "#f0a030"}};

static double ratio_of(const comparison *c, size_t mode)
{
    return c->peer.seconds / (mode ? c->fast : c->ours).seconds;
}

static void draw_text(FILE *file, double x, double y, const char *anchor, const char *text)
{
    fprintf(file, "<text x='%.1f' y='%.1f' text-anchor='%s'>%s</text>\n", x, y, anchor, text);
}

static void draw_bar(FILE *file, double x, double y, double length, size_t mode, const char *label)
{
    fprintf(file, "<rect x='%.1f' y='%.1f' width='%.1f' height='%d' fill='%s'/>\n", x, y, length,
            BAR, modes[mode].colour);
    draw_text(file, x + length + 4, y + BAR - 2, "start", label);
}

static void draw_grid(FILE *file, int top_ratio, double unit, int bottom)
{
    for (int ratio = 0; ratio <= top_ratio; ratio++) {
        const double x = LEFT + ratio * unit;
        char label[16];
        snprintf(label, sizeof label, "%d×", ratio);
        fprintf(file, "<path d='M%.1f %dV%d' stroke='%s'/>\n", x, TOP - 4, bottom,
                ratio == 1 ? "#000" : "#ddd");
        draw_text(file, x, bottom + 16, "middle", ratio == 1 ? "cuSOLVER" : label);
    }
}

nd_status plot_ratios(const char *path, const char *card, const char *const *shapes,
                      const comparison *results, size_t count)
{
    FILE *file = fopen(path, "w");
    if (!file) return nd_fail(ND_BAD_ARGUMENT, "cannot write %s: %s", path, strerror(errno));
    double largest = 1;
    for (size_t i = 0; i < 2 * count; i++)
        largest = fmax(largest, ratio_of(&results[i / 2], i % 2));
    const double unit = (WIDTH - LEFT - RIGHT) / ceil(largest);
    const int bottom = TOP + ROW * (int)count;

    fprintf(file,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-size='12' "
            "font-family='sans-serif'>\n<rect width='100%%' height='100%%' fill='#fff'/>\n"
            "<text x='%d' y='22' font-size='15'>Cholesky: speed relative to cuSOLVER, %s</text>\n",
            WIDTH, bottom + BOTTOM, LEFT, card);
    draw_grid(file, (int)ceil(largest), unit, bottom);
    for (size_t mode = 0; mode < ND_COUNT(modes); mode++) {
        draw_bar(file, LEFT + 70.0 * (double)mode, 34, BAR, mode, modes[mode].name);
        for (size_t i = 0; i < count; i++) {
            const double y = (double)(TOP + ROW * i + BAR * mode),
                         ratio = ratio_of(&results[i], mode);
            char label[16];
            snprintf(label, sizeof label, "%.1f", ratio);
            draw_bar(file, LEFT, y, ratio * unit, mode, label);
            if (mode == 0) draw_text(file, LEFT - 8, y + BAR + 4, "end", shapes[i]);
        }
    }
    fprintf(file, "</svg>\n");
    return fclose(file) ? nd_fail(ND_INTERNAL, "cannot write %s", path) : nd_ok();
}
