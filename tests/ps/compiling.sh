#!/bin/bash
# The headers in programs of several shapes, found as a user finds them in the build directory.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

unset LD_LIBRARY_PATH
export PKG_CONFIG_PATH=${BUILD_DIR:?}/meson-uninstalled
read -ra cflags < <(pkg-config --cflags kvlane-ps)
read -ra libs < <(pkg-config --libs kvlane-ps)
readonly strict=(-Wall -Wextra -Wshadow -pedantic -Werror "${cflags[@]}")

test_each_header_compiles_alone() {
    local header
    for header in "$SOURCE_DIR"/include/ps/*.h; do
        echo "#include <ps/${header##*/}>" >alone.cc
        expect 0 c++ -std=c++11 "${strict[@]}" -fsyntax-only alone.cc
    done
}

test_a_program_keeps_its_own_macros() {
    cat >own.cc <<'END'
#define CHECK(a, b) 1
#define CHECK_EQ 2
#define CHECK_NOTNULL 3
#define LOG(...) 4
#define LL 5
#define PS_VLOG 6
#define DCHECK 10
#define VLOG 11
#define LOG_INFO 12
#define INFO 7
#define ERROR 8
#define FATAL 9
#include "ps/ps.h"
static_assert(CHECK(, ) + CHECK_EQ + CHECK_NOTNULL + LOG() + LL + PS_VLOG == 21, "replaced");
static_assert(DCHECK + VLOG + LOG_INFO == 33, "replaced");
template class ps::KVWorker<float>;
void ours(int number) { CHECK_GT(number, 0) << "still there"; }
END
    expect 0 c++ -std=c++11 "${strict[@]}" -fsyntax-only own.cc
}

# The example's job needs MyRank from another library to know of main's Start.
test_a_programs_libraries_share_one_job() {
    local hidden=(-std=c++17 "${strict[@]}" "${SANITIZE_FLAG:?}" -fvisibility=hidden)
    cat >rank.cc <<'END'
#include "ps/ps.h"
__attribute__((visibility("default"))) int Rank() { return ps::MyRank(); }
END
    sed 's/ps::MyRank/Rank/; s/^#include.*/&\nint Rank();/' "$SOURCE_DIR/examples/ps-lite/sum.cc" >sum.cc
    has sum.cc '<< Rank\(\)'
    expect 0 c++ "${hidden[@]}" -shared -fPIC rank.cc -o librank.so "${libs[@]}"
    expect 0 c++ "${hidden[@]}" sum.cc "$PWD/librank.so" -o sum "${libs[@]}"
    expect 0 "$BUILD_DIR/tools/kvlane" run --all-roles -n 2 ./sum
    has_lines out '[worker 0] rank 0: 2 20 200' '[worker 1] rank 1: 2 20 200'
    is_empty err

    # A library with other keys is refused.
    sed -i 's,ps/ps.h,ps/base.h,; s/ps::MyRank()/0/' rank.cc
    expect 0 c++ "${hidden[@]}" -DUSE_KEY32=1 -shared -fPIC rank.cc -o librank.so
    expect 1 "$BUILD_DIR/tools/kvlane" run --all-roles -n 1 ./sum
    has err 'rank.cc has 32-bit keys, but sum.cc has 64-bit keys.*USE_KEY32'
}

test_the_include_path_has_the_public_headers_alone() {
    expect 0 pkg-config --cflags-only-I kvlane
    grep -oE -- "-I($SOURCE_DIR|$BUILD_DIR)\S*" out >ours
    has_lines ours "-I$SOURCE_DIR/include"
}

run_tests
