/* Delimited text, as people and their programs save it. */
#include "tests/clients/support.h"

#define M2 "4 2.5\n2.5 3\n"
#define M3 "4 2 -1\n2 3 0.5\n-1 0.5 5\n"

static const reading_case plain[] = {
    {"4,2.5\n2.5,3\n", M2},
    {"4,2\n2,3", "4 2\n2 3\n"},
    {"4, 2.5\r\n2.5, 3\r\n", M2},
    {"4,2.5\r2.5,3\r", M2},
    {"4;2,5\n2,5;3\n", M2},
    {"4;2.5\n2.5;3\n", M2},
    {"4\t2,5\n2,5\t3\n", M2},
    {"4 2,5\n2,5 3\n", M2},
    {"  4.0   2.5 \n\t2.5 \t 3.\n", M2},
    {"| 4 | 2.5 |\n|---|---|\n| 2.5 | 3 |\n", M2},
    {"\"4\",\"2,5\"\n\"2,5\",\"3\"\n", M2},
    {"4,2.5,\n2.5,3,\n", M2},
    {",4,2.5\n,2.5,3\n", M2},
    {"\xef\xbb\xbf"
     "4,2.5\n\n\n2.5,3\n\n\x1a",
     M2},
    {"sep=;\n4;2,5\n2,5;3\n", M2},
    {"# made by savetxt\n4 2.5\n% half way\n2.5 3\n", M2},
    {"+0.4D+01,25e-1\n.25E1,3\n", M2},
    {"\u22121,NaN\n-inf,Infinity\n", "-1 NaN\n-Infinity Infinity\n"},
    {"1.234,5;2\n1.000;1\u00a0000\n", "1234.5 2\n1000 1000\n"},
    {"\"1,234.5\",2\n1'000,3\n", "1234.5 2\n1000 3\n"},
    {"4,000;2,500\n2,500;3,000\n", M2},
    {"7\n", "7\n"},
    {"1.5\n-2\n3\n", "1.5\n-2\n3\n"},
    {"1.5;\n-2;\n", "1.5\n-2\n"},
    {"1,2,3\n4,5,6\n", "1 2 3\n4 5 6\n"},
};

static const reading_case dressed[] = {
    {"x,y\n4,2.5\n2.5,3\n", M2},
    {"Covariance of returns\n\nx,y\n4,2.5\n2.5,3\n", M2},
    {"Stiffness;;\n;x;y\nx;4;2,5\ny;2,5;3\n", M2},
    {"Stiffness matrix of beam 7\n4 2.5\n2.5 3\n", M2},
    {"name,x,y\n\"Smith, \"\"J\"\"\",4,2.5\nrow 2,2.5,3\n", M2},
    {"2024-01-31,4,2.5\n2024-02-29,2.5,3\n", M2},
    {"\xe9t\xe9;hiver\n4;2,5\n2,5;3\n", M2},
    {"b\n1.5\n2\n", "1.5\n2\n"},
    /* pandas */
    {",0,1,2\n0,4,2,-1\n1,2,3,0.5\n2,-1,0.5,5\n", M3},
    {",0,1\n0,4,2.5\n1,2.5,3\n", M2},
    {",0\n0,1.5\n1,2\n", "1.5\n2\n"},
    {",x,y\n10,4,2.5\n20,2.5,3\n", M2},
    {",0,1\nx,4,2.5\ny,2.5,3\n", M2},
    {"Unnamed: 0,x,y\n0,4,2.5\n1,2.5,3\n", M2},
    {"     0    1\n0  4.0  2.5\n1  2.5  3.0\n", M2},
    /* R */
    {"\"\",\"V1\",\"V2\"\n\"1\",4,2.5\n\"2\",2.5,3\n", M2},
    {"\"V1\" \"V2\"\n\"1\" 4 2.5\n\"2\" 2.5 3\n", M2},
    {"V1\tV2\n1\t4\t2.5\n2\t2.5\t3\n", M2},
    {"x y\nx 4 2.5\ny 2.5 3\n", M2},
    {"     [,1] [,2]\n[1,]  4.0  2.5\n[2,]  2.5  3.0\n", M2},
};

static const reading_case doubtful[] = {
    {"0,1\n4,2.5\n2.5,3\n", M2, "line 1: took these numbers for a header", {.square = true}},
    {"0,1\n4,2.5\n2.5,3\n", NULL, "line 1: \"0,1\" could be data or number the columns"},
    {"0,1\n4,2.5\n2.5,3\n", M2, NULL, {.header = ND_YES}},
    {"0,1\n4,2.5\n2.5,3\n", "0 1\n" M2, NULL, {.header = ND_NO}},
    {"1,2\n2,5.5\n", "1 2\n2 5.5\n", NULL, {.square = true}},
    {"0\n1.5\n2.0\n", "1.5\n2\n", "--header no", {.rows = 2}},
    {"0\n1.5\n2.0\n", NULL, "line 1: \"0\" could be data or number the columns"},
    {"0\n1.5\n2.0\n", "0\n1.5\n2\n", NULL, {.shape_is_checked = true}},
    {"0\n1\n2\n", NULL, "line 1: \"0\" could be data", {.rows = 2}},
    {"1\n2.5\n3.5\n", NULL, "line 1: \"1\" could be data", {.rows = 2}},
    {"0,1\n4,2.5\n2.5,3\n7,8\n", NULL, "line 1: \"0,1\" could be data"},
    {"0,1\n1,0\n", "0 1\n1 0\n"},
    {"x,1\ny,2\nz,3\n", "1\n2\n3\n", NULL, {.rows = 2}},
    {"x,0\ny,2\nTotal,2\n", NULL, "line 3: the row \"Total\" may sum up", {.rows = 2}},
    {"firm,0\nx,1.5\ny,2.0\n", "1.5\n2\n", "--header no", {.rows = 2}},
    {"firm,0,1\nx,4,2.5\ny,2.5,3\n", M2, "--header no", {.square = true}},
    {"1,4\n2,5\n", "4\n5\n", NULL, {.right_side = true, .labels = ND_YES}},
    {"firm,2023,2024\nx,4,2.5\ny,2.5,3\n", NULL, "line 1: \"firm,2023,2024\" could be data"},
    {"0\n1.5\n2\n", "0\n1.5\n2\n", NULL, {.rows = 3}},
    {",2023,2024\n2023,4,2.5\n2024,2.5,3\n", M2, "line 1: took these numbers for a header"},
    {"1,4,2.5\n2,2.5,3\n", M2, "--labels no", {.square = true}},
    {"1,0.5\n2,7\n3,9\n", "1 0.5\n2 7\n3 9\n", "--labels yes"},
    {"1;0,5\n2;7,0\n3;9,0\n", NULL,
     "line 1: the first column, from 1 on, could be data or the ids"},
    {"code,y\n507,1\n92,2\n", NULL, "say --labels no or --labels yes", {.right_side = true}},
    {"code,y\n507,1\n92,2\n", "507 1\n92 2\n", NULL, {.right_side = true, .labels = ND_NO}},
    {"507 0.5\n92 2.0\n", NULL, "say --labels no or --labels yes", {.right_side = true}},
    {"507 1\n92 2\n", "507 1\n92 2\n", NULL, {.right_side = true}},
    {"code,x,y\n507,4,2.5\n92,2.5,3\n", M2, "--labels no", {.square = true}},
    {"4,2.5\n2.5,3\n", M2, NULL, {.square = true, .beside_right_side = true, .labels = ND_YES}},
    {"1,0.5\n2,7\n3,9\n", "0.5\n7\n9\n", NULL, {.labels = ND_YES}},
    {"4,5\n2,25\n7,1\n", "4 5\n2 25\n7 1\n", "line 1: read \"4,5\" as two numbers"},
    {"4,5\n2,25\n", NULL, "line 1: \"4,5\" could be one number or two", {.right_side = true}},
    {"4,5\n2,25\n", "4 5\n2 25\n", NULL, {.right_side = true, .decimal = '.'}},
    {"4,5\n", "4 5\n", NULL, {.right_side = true, .rows = 2}},
    {"force\n4,5\n2,25\n7,1\n", NULL, "line 2: \"4,5\" could be one number or two"},
    {"4,5\n2,05\n", NULL, "line 2: \"2,05\" could be one number or two"},
    {"4,5\n2\n7,1\n", NULL, "line 2: this row has 1 field, but others have 2; if the commas"},
    {"4,5\n2\n7,1\n", "4.5\n2\n7.1\n", NULL, {.decimal = ','}},
    {"4;1.250\n1.250;3\n", NULL, "line 1: \"1.250\" could be a fraction or"},
    {"4\t3\n1,250\t3\n", NULL, "line 2: \"1,250\" could be a fraction or"},
    {"4;1.250\n1.250;3\n", "4 1.25\n1.25 3\n", NULL, {.decimal = '.'}},
    {"4;1.250\n1.250;3\n", "4 1250\n1250 3\n", NULL, {.decimal = ','}},
    {"2\n4 2.5\n2.5 3\n", M2, "line 1: took \"2\" for the matrix's size"},
    {"4,2.5\n2.5,3\nSource: a survey\n", M2, "line 3: left out \"Source: a survey\""},
    {"x,4,2.5\nTotal,4,2.5\n", NULL, "line 2: the row \"Total\" may sum up the others"},
    {"x,4,2.5\nALL,2.5,3\n", M2, NULL, {.square = true}},
    {"x,4,2.5\nmean,2.5,3\n", M2, NULL, {.labels = ND_YES}},
    {"x,y,z\n4,2.5,\n2.5,3,\n", NULL, "line 1: column 3, \"z\", is empty in every row"},
    {"b\nabout 1.5\n2\n3\n", NULL, "line 2"},
    {",0.5,1.5\n0.5,4,2.5\n1.5,2.5,3\n", NULL,
     "line 1: field 1 is empty; if this line is a header"},
    {",0.5,1.5\n0.5,4,2.5\n1.5,2.5,3\n", M2, NULL, {.header = ND_YES}},
    {"9,9,9\n4,2.5\n2.5,3\n", M2, NULL, {.skip = 1}},
};

static const reading_case broken[] = {
    {"", NULL, "the file is empty"},
    {"\n# nothing\n", NULL, "the file holds no numbers"},
    {"x,y\n", NULL, "line 1: \"x,y\" is not a row of numbers"},
    {"4,2,1\n2,3\n1,0,5\n", NULL, "line 2: this row has 2 fields, but others have 3"},
    {"4\n2,3\n1,0,5\n", NULL, "line 1: the upper triangle is blank"},
    {"4\n2,3,1\n1,0,5\n", NULL, "line 1: this row has 1 field, but others have 3"},
    {"4,2,1\n2,3,0\n1,0\n", NULL, "line 3: this row has 2 fields"},
    {"4,x,1\n2,3,0\n1,0,5\n", NULL, "line 1: field 2, \"x\", is not a number"},
    {"4,2,1\n2,3,0\n1,0,S\n", NULL, "line 3: field 3, \"S\", is not a number"},
    {"4,2,1\n2,,0\n1,0,5\n", NULL, "line 2: field 2 is empty"},
    /* A symmetric matrix that has lost its corner looks like one with names on two sides. */
    {",2,1\n2,3,0\n1,0,5\n", NULL, "line 1: field 1 is empty"},
    {"four,2.5,1\n2.5,3,0\n1,0,5\n", NULL, "line 1: field 1, \"four\", is not a number"},
    {"4,2.5\n#N/A,3\n", NULL, "line 2: field 1, \"#N/A\", is not a number"},
    {"$4,2.5\n$5,3\n", NULL, "line 1: field 1, \"$4\", is not a number"},
    {"NA\n1.5\n2\n", NULL, "line 1: field 1, \"NA\", is not a number"},
    {"b\n1.5\n\"\"\n2\n", NULL, "line 3: field 1 is empty"},
    {"4,2.5,ok\n2.5,3,ok\n", NULL, "field 3, \"ok\", is not a number; only the first column"},
    {"4;2,5\n2.5;3\n", NULL, "line 2: \"2.5\" does not have the decimal comma of line 1"},
    {"4,2.5\n2.5,1e999\n", NULL, "line 2: 1e999 is too large"},
    {"4,2.5\n2.5,0x10\n", NULL, "\"0x10\", is not a number"},
    {"4\t\t2.5\n2.5\t\t3\n", NULL, "--separator space"},
};

/* Lines that look like comments, titles, footnotes or padding, and may be data all the same. */
static const reading_case asides[] = {
    {",cost,% rise\ncost,4,2.5\n% rise,2.5,3\n", M2},
    {"#,x,y\nx,4,2.5\ny,2.5,3\n", M2},
    {"# of sales,4,2.5\ny,2.5,3\n", M2, NULL, {.square = true}},
    {"x,4,2.5\n\"# of sales\",2.5,3\n", M2},
    {"x,4,2.5\n#y,9,9\nz,2.5,3\n", NULL, "line 2: \"#y,9,9\" could be a comment or a row"},
    {"# from the survey, 2nd wave\nx,4,2.5\n// checked\ny,2.5,3\n", M2},
    {"4,2.5\n#9,9\n2.5,3\n", M2},
    {"# name: A\n# rows: 2\n# columns: 2\n 4 2.5\n 2.5 3\n", M2},
    {"4;2,5\n#NV;3\n", NULL, "line 2: field 1, \"#NV\", is not a number"},
    {"####,2.5\n2.5,3\n", NULL, "line 1: field 1, \"####\", is not a number"},

    {"K =\n\n   4.0   2.5\n   2.5   3.0\n", M2},
    {"K =\n\n   1.0e+05 *\n\n   4.0   2.5\n   2.5   3.0\n", NULL, "line 3: \"1.0e+05 *\" scales"},
    {"f =\n\n   1.0e-04 *\n\n   4.0\n   2.5\n", NULL, "line 3: \"1.0e-04 *\" scales"},
    {"All values times 0.001\n4 2.5 1 1\n", NULL, "line 1"},
    {"Unit,1000,,\n4,2.5,1,1\n", NULL, "line 1"},
    {"Load case 3\n\nforce\n1.5\n2\n", "1.5\n2\n"},
    {"Forces\n\"\"\nforce\n1.5\n2\n", "1.5\n2\n"},
    {"node,force\nleft,NA\nright,2\n", NULL, "line 2: field 2, \"NA\", is not a number"},
    {"```\nx,4,2.5\ny,2.5,3\n```\n", M2},
    {"Stiffness - first beam\n4 2.5\n2.5 3\n", M2},
    {"Results\nforce\n1.5\n2\n", "1.5\n2\n", NULL, {.rows = 2}},
    {"1.0e-03 *,\n4,2.5\n2.5,3\n", NULL, "line 1: \"1.0e-03 *,\" scales"},
    {"node force\nleft unknown\nright 2\n", NULL, "line 2: \"left unknown\" is below the header"},
    {"node force\nleft NA\nright 2\n", NULL, "line 2"},
    {"left 1\nright NA\n", NULL, "line 2: field 2, \"NA\", is not a number"},
    {"left 1\nright 2\ndtype: int64\n", "1\n2\n", "as a footnote"},
    {"5kg\n1.5\n2\n", NULL, "line 1"},
    {"force\nunknown\n1.5\n2\n", NULL, "line 2: \"unknown\" is below the header"},
    {"1.5\n2\nunknown\n", NULL, "line 3"},
    {"node,force\nleft,\nright,2\n", NULL, "line 2: \"left,\" is below the header"},
    {"node,force\nleft,unknown\nright,2\n", NULL, "line 2: \"left,unknown\" is below the header"},
    {"node force\nleft\nright 2\n", NULL, "line 2: \"left\" is below the header"},
    {"left,\nright,2\n", NULL, "line 1: field 2 is empty"},
    {"left end 1\nright 2\n", NULL, "line 1"},
    {"node,force\nleft,1\nright end,\n", NULL, "line 3: field 2 is empty"},
    {"x,y\nm,kg\n4,2.5\n2.5,3\n", NULL, "line 2: \"m,kg\" is below the header"},
    {",x,y\nx,4,2.5\ny,2.5,3\nSource: a survey,,\n", M2, "as a footnote", {.square = true}},

    {"4,2.5\n,\n2.5,3\n", NULL, "line 2: this row is empty"},
    {"4,2.5\n,\n2.5,3\n,\n", M2, NULL, {.square = true}},
    {"4;\n;\n2,5;\n", "4\n2.5\n", NULL, {.rows = 2}},
    {"Title,,\n,,\n,x,y\nx,4,2.5\n,,\ny,2.5,3\n,,\n", M2},
    {"4,2.5,\n2.5,3,\n,,\n",
     NULL,
     "line 3: this row is empty, and so is column 3",
     {.square = true}},
    {",,\n,4,2.5\n,2.5,3\n",
     NULL,
     "line 1: this row is empty, and so is column 1",
     {.square = true}},
    {",,\n,4,2.5\n,2.5,3\n", M2, NULL, {.square = true, .skip = 1}},
    {"w,x,y\n,,\n,4,2.5\n,2.5,3\n", NULL, "column 1, \"w\", is empty", {.square = true}},
    {",x,y,z\nx,4,2.5,\ny,2.5,3,\nz,,,\n", NULL, "column 4, \"z\", is empty", {.square = true}},
};

static const reading_case squares[] = {
    {"4,,\n2,3,\n-1,0.5,5\n", M3, NULL, {.square = true}},
    {"4\n2 3\n-1 0.5 5\n", M3, NULL, {.square = true}},
    {"4,2,-1\n,3,0.5\n,,5\n", M3, NULL, {.square = true}},
    {"Title;;;\n;x;y;z\nx;4;;\ny;2;3;\nz;-1;0,5;5\n", M3, NULL, {.square = true}},
    {"\tx\ty\tz\nx\t4\t2\t-1\ny\t\t3\t0.5\nz\t\t\t5\n", M3, NULL, {.square = true}},
    {",0,1,2\n0,4,,\n1,2,3,\n2,-1,0.5,5\n", M3, NULL, {.square = true}},
    {"4,\n2.5,3\n", "4 0\n2.5 3\n", NULL, {.square = true, .triangular = true}},
    {"4,\n2.5,3\n", NULL, "line 1: the upper triangle is blank"},
    {"4,,\n2,3,\n,0.5,5\n", NULL, "is empty", {.square = true}},
    {",x,y,z\nx,,,\ny,2,,\nz,-1,0.5,\n", NULL, "is empty", {.square = true}},

    {",x,y\ny,2.5,3\nx,4,2.5\n", NULL, "line 1: the rows and columns are labelled in different"},
    {",0,1\n1,2.5,3\n0,4,2.5\n", NULL, "line 1", {.square = true}},
    {",x,y\nx,4,2.5\nz,2.5,3\n", NULL, "row 2 is \"z\", but column 2 is \"y\"", {.square = true}},
    {",x,y\nx,4,2.5\nz,2.5,3\n", M2},
    {",BF.B,X9984\nBF-B,4,2.5\n9984,2.5,3\n", M2, NULL, {.square = true}},
    {"region,EU,NA\nEU,4,2.5\nNA,2.5,3\n", M2, NULL, {.square = true}},
};

static void reads_or_names_the_cause(void **state)
{
    (void)state;
    check_readings("m.csv", plain, ND_COUNT(plain));
    check_readings("m.csv", dressed, ND_COUNT(dressed));
    check_readings("m.csv", doubtful, ND_COUNT(doubtful));
    check_readings("m.csv", broken, ND_COUNT(broken));
    check_readings("m.csv", asides, ND_COUNT(asides));
    check_readings("m.csv", squares, ND_COUNT(squares));
}

static void survives_damage(void **state)
{
    (void)state;
    check_damaged_readings("m.csv", dressed, ND_COUNT(dressed));
    check_damaged_readings("m.csv", doubtful, ND_COUNT(doubtful));
    check_damaged_readings("m.csv", asides, ND_COUNT(asides));
    check_damaged_readings("m.csv", squares, ND_COUNT(squares));
}

typedef struct {
    char separator, decimal;
    const char *quote, *line_end;
    bool header, labels, trailing;
} style;

static style random_style(test_random *random)
{
    style s = {.separator = ",;\t |"[random_below(random, 5)],
               .decimal = ".,"[random_below(random, 2)],
               .quote = random_below(random, 3) ? "" : "\"",
               .line_end = (const char *[]){"\n", "\r\n", "\r", "\n\n"}[random_below(random, 4)],
               .header = random_below(random, 2),
               .labels = random_below(random, 2),
               .trailing = random_below(random, 2)};
    if (s.separator == s.decimal) s.quote = "\"";
    return s;
}

/* Row -1 is the header, and column -1 the labels. */
static void append_row(nd_text *text, const style *s, const numd_tensor *matrix, int row)
{
    const int columns = (int)matrix->shape[1];
    for (int column = -s->labels; column < columns; column++) {
        char field[40];
        if (row < 0 || column < 0)
            snprintf(field, sizeof field, "v%d", row + column + 2);
        else
            snprintf(field, sizeof field, "%.16e",
                     ((double *)matrix->data)[row * columns + column]);
        char *point = strchr(field, '.');
        if (point) *point = s->decimal;
        nd_text_print(text, "%s%s%s", s->quote, field, s->quote);
        if (column + 1 < columns || s->trailing) nd_text_append(text, &s->separator, 1);
    }
    nd_text_print(text, "%s", s->line_end);
}

/* text is ASCII. unit is 1, or 2 for UTF-16 in either byte order. */
static void write_encoded(const nd_text *text, size_t unit, bool big_endian)
{
    nd_text bytes = {0};
    if (unit == 2) nd_text_append(&bytes, big_endian ? "\xfe\xff" : "\xff\xfe", 2);
    for (size_t i = 0; i < text->length; i++) {
        const char wide[3] = {0, text->data[i], 0};
        nd_text_append(&bytes, wide + (unit == 1 || !big_endian), unit);
    }
    write_bytes("m.csv", bytes.data, bytes.length);
    nd_text_free(&bytes);
}

static void every_style_gives_the_same_bits(void **state)
{
    (void)state;
    test_random random = {1};
    for (int round = 0; round < 1500; round++) {
        double values[5 * 5];
        for (size_t i = 0; i < ND_COUNT(values); i++)
            values[i] = ldexp(random_normal(&random), (int)random_below(&random, 2000) - 1000);
        const numd_tensor matrix = {
            NUMD_F64, 2, {1 + random_below(&random, 5), 2 + random_below(&random, 4)}, values};

        const style s = random_style(&random);
        nd_text text = {0};
        if (random_below(&random, 2)) nd_text_print(&text, "Results%s", s.line_end);
        for (int row = -s.header; row < matrix.shape[0]; row++)
            append_row(&text, &s, &matrix, row);
        write_encoded(&text, 1 + random_below(&random, 2), random_below(&random, 2));

        numd_tensor found = read_tensor("m.csv");
        assert_same_tensor(&found, &matrix);
        numd_tensor_free(&found);
        nd_text_free(&text);
    }
}

/* One row of a table, or one cell of it, has a gap for each of its values. */
static void no_row_with_gaps_is_passed_over(void **state)
{
    (void)state;
    static const char *const gaps[] = {"", "NA", "#N/A", "-", "pending"};
    static const char *const labels[] = {"oak", "% ash", "#elm", "red fir"};
    test_random random = {3};
    for (int round = 0; round < 3000; round++) {
        const char separator = ",;\t"[random_below(&random, 3)];
        const char *gap = gaps[random_below(&random, ND_COUNT(gaps))];
        const bool labelled = random_below(&random, 2);
        const int rows = 3 + random_below(&random, 2),
                  columns = 2 - labelled + random_below(&random, 3);
        const int row_of_gaps = random_below(&random, rows);
        const int only_gap = random_below(&random, 2) ? (int)random_below(&random, columns) : -1;

        nd_text text = {0};
        if (random_below(&random, 2)) nd_text_print(&text, "Growth of trees\n");
        for (int row = -1; row < rows; row++) {
            if (labelled) nd_text_print(&text, "%s%c", row < 0 ? "tree" : labels[row], separator);
            for (int column = 0; column < columns; column++) {
                if (row < 0)
                    nd_text_print(&text, "plot_%c", 'a' + column);
                else if (row == row_of_gaps && (only_gap < 0 || only_gap == column))
                    nd_text_print(&text, "%s", gap);
                else
                    nd_text_print(&text, "%.2f", random_normal(&random));
                nd_text_print(&text, "%c", column + 1 < columns ? separator : '\n');
            }
        }
        check_readings("m.csv", &(reading_case){text.data, NULL, "line "}, 1);
        nd_text_free(&text);
    }
}

/* Every way in which a sheet can hold a matrix with one variable that has no values. */
static void no_variable_without_values_is_passed_over(void **state)
{
    (void)state;
    for (int form = 0; form < 2 * 2 * 3 * 3 * 4; form++) {
        const bool header = form % 2, labelled = form / 2 % 2;
        const char separator = ",;\t"[form / 4 % 3];
        const int side = form / 12 % 3 - 1, missing = form / 36;
        nd_text text = {0};
        for (int row = -header; row < 4; row++) {
            for (int column = -labelled; column < 4; column++) {
                if ((row < 0) != (column < 0))
                    nd_text_print(&text, "%c", 'p' + ND_MAX(row, column));
                else if (row >= 0 && row != missing && column != missing &&
                         side * (row - column) >= 0)
                    nd_text_print(&text, "%s", row == column ? "9.5" : "1.5");
                nd_text_print(&text, "%c", column < 3 ? separator : '\n');
            }
        }
        check_readings("m.csv", &(reading_case){text.data, NULL, "line ", {.square = true}}, 1);
        nd_text_free(&text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(reads_or_names_the_cause),
        scratch_test(survives_damage),
        scratch_test(every_style_gives_the_same_bits),
        scratch_test(no_row_with_gaps_is_passed_over),
        scratch_test(no_variable_without_values_is_passed_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
