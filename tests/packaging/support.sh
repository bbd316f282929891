# shellcheck shell=bash
# Projects outside the checkout, which build the two examples as the page on installing says.
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

# Meson sets it, which would hide a program that can't find the library by itself.
unset LD_LIBRARY_PATH

# documented LANGUAGE: the page's code block in that language.
documented() {
    sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$SOURCE_DIR/docs/installing.md"
}

copy_examples() {
    cp "$SOURCE_DIR/examples/allreduce.c" "$SOURCE_DIR/examples/ps-lite/sum.cc" .
}

# runs_allreduce KVLANE PROGRAM
runs_allreduce() {
    expect 0 "$1" run -n 2 -s 1 "$2"
    has_lines out '[worker 0] rank 0 of 2: the sum is 3' '[worker 1] rank 1 of 2: the sum is 3'
}

runs_sum() {
    expect 0 "$1" run --all-roles -n 2 "$2"
    has_lines out '[worker 0] rank 0: 2 20 200' '[worker 1] rank 1: 2 20 200'
}

is_static() {
    expect 0 ldd "$1"
    lacks out libkvlane
}
