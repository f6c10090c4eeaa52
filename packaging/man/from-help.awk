# Makes a man page of a program's --help, so that the two cannot disagree.
#
#   PROGRAM --help | awk -v version=V -f from-help.awk - TEMPLATE
#
# The template's line @HELP@ becomes the synopsis and the description.

function escaped(text) {
    gsub(/\\/, "\\e", text)
    gsub(/-/, "\\-", text)
    sub(/^ +/, "", text)
    sub(/ +$/, "", text)
    return "\\&" text
}

# An entry is a term and its meaning. A long term leaves one space before the meanings' column,
# or has its meaning on the next line.
function print_entry(line, following,    end) {
    if (match(substr(line, 3), /  +/))
        end = column = RSTART + RLENGTH + 1
    else
        end = following ~ /^   / ? length(line) : column
    print ".TP\n\\fB" escaped(substr(line, 1, end)) "\\fR"
    if (end < length(line)) print escaped(substr(line, end + 1))
}

function print_help(    i, line, heading) {
    print ".SH SYNOPSIS\n" escaped(substr(help[1], length("Usage: ") + 1)) "\n.SH DESCRIPTION"
    for (i = 2; i <= lines; i++) {
        line = help[i]
        if (line ~ /^[^ ].*:$/)
            print ".SS " (heading = substr(line, 1, length(line) - 1))
        else if (line == "")
            continue
        else if (heading == "Examples")
            print ".EX\n" escaped(line) "\n.EE"
        else if (line ~ /^  [^ ]/)
            print_entry(line, help[i + 1])
        else
            print (help[i - 1] == "" ? ".PP\n" : "") escaped(line)
    }
}

NR == FNR { help[++lines] = $0; next }
$0 == "@HELP@" { print_help(); next }
{ sub(/@VERSION@/, version); print }
