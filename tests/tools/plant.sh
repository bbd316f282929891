# shellcheck shell=bash
# For tests that plant bugs. Source tap.sh first.

# write_planted FILE [OLD NEW]...: copies lib/FILE to planted.c. Each OLD must be in it exactly once.
write_planted() {
    local file=$1 text
    text=$(<"${SOURCE_DIR:?}/lib/$file")
    shift
    while (($#)); do
        [[ $text == *"$1"* && $text != *"$1"*"$1"* ]] || fail "lib/$file must have once: $1"
        text=${text/"$1"/"$2"}
        shift 2
    done
    printf '%s\n' "$text" >planted.c
}
