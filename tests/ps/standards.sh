#!/bin/bash
# Every member of every template, in each standard. Usage: standards.sh COMPILER
set -u
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

readonly compiler=${1:?}
if ! type -P "$compiler" >/dev/null; then
    echo "1..0 # SKIP there is no $compiler"
    exit
fi

readonly dmlc_core=${DMLC_CORE:-/usr/include/dmlc}

# compiles FILE FLAG...
compiles() {
    expect 0 "$compiler" -Wall -Wextra -Wshadow -pedantic -Werror -I"$SOURCE_DIR/include" \
        -fsyntax-only "$@"
}

# Sets without_dmlc_core to flags for the compiler's own include path, less any dmlc/ on it.
hide_dmlc_core() {
    local folder copy
    without_dmlc_core=(-nostdinc)
    while read -r folder; do
        if [[ -e $folder/dmlc ]]; then
            copy=$(mktemp -d -p "$PWD")
            ln -s "$folder"/* "$copy"
            rm "$copy/dmlc"
            folder=$copy
        fi
        without_dmlc_core+=(-isystem "$folder")
    done < <("$compiler" -E -v -x c++ /dev/null 2>&1 | sed -n '/^#include </,/^End/s/^ //p')
}

test_the_whole_api_compiles_without_warnings() {
    cat >whole.cc <<'END'
#include "ps/ps.h"
template class ps::SArray<double>;
template class ps::KVWorker<float>;
template class ps::KVServer<char>;
template struct ps::KVServerDefaultHandle<int>;
using namespace ps;
int check(const std::unordered_map<Key, std::string> &map, int *pointer)
{
    CHECK_NE(map.find(1), map.end()) << "iterators can't be printed";
    CHECK_EQ(map.size(), 1);
    if (pointer)
        PS_VLOG(1) << *CHECK_NOTNULL(pointer);
    else
        LL << std::strlen("") << std::max(1, 2) << sizeof(std::thread) << sizeof(std::mutex);
    assert(pointer);
    DCHECK_NE(pointer, nullptr) << GetEnv("A", 1) << GetEnv("B", true) << GetEnv("C", "text");
    LOG_IF(INFO, pointer) << "a";
    DLOG(WARNING) << "b";
    Start(), Start("name"), Start(nullptr), Start(0), Start(0u), StartAsync(), StartAsync(0L);
    Finalize(), Finalize(false), Finalize(0), Finalize(map.size()), Finalize(0, Node::JOINT);
    LOG(FATAL) << "no return follows";
}
END
    hide_dmlc_core
    compiles whole.cc -std=c++11 "${without_dmlc_core[@]}"
    compiles whole.cc -std=c++17 -DUSE_KEY32=1 -DNDEBUG
    compiles whole.cc -std=c++20
}

test_dmlc_logging_h_needs_no_dmlc_core() {
    cat >alone.cc <<'END'
#include <dmlc/logging.h>
#ifdef DMLC_BASE_H_
#error dmlc-core is there
#endif
#ifdef NDEBUG
static_assert((DCHECK_EQ(1, 2), DLOG(FATAL) << "no", true), "NDEBUG turns these off");
#endif
dmlc::Error error("");
END
    hide_dmlc_core
    compiles alone.cc -std=c++17 -DNDEBUG "${without_dmlc_core[@]}"
}

# By -I, as a project has its own copy: a system header's clashes would go unreported.
test_dmlc_core_compiles_beside_ours_in_either_order() {
    [[ -e $dmlc_core/base.h ]] || skip "there is no $dmlc_core: install libdmlc-dev"
    mkdir real
    cp -r "$dmlc_core" real/dmlc
    printf '#include <%s.h>\n' dmlc/{logging,io,parameter} >theirs
    echo '#include <ps/base.h>' >ours
    cat >body <<'END'
static_assert(sizeof(dmlc::LogMessageFatal), "dmlc-core's header is shadowed");
void check(int a) try { CHECK_EQ(a, 1) << "why"; LL << a; } catch (const dmlc::Error &) {}
END
    cat theirs ours body >first.cc
    cat ours theirs body >last.cc
    compiles first.cc -std=c++11 -Wno-shadow -Wno-unused-parameter -Ireal
    compiles last.cc -std=c++11 -Wno-shadow -Wno-unused-parameter -Ireal
}

run_tests
