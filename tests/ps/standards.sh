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

test_the_whole_api_compiles_without_warnings() {
    local standard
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
    LOG(FATAL) << "no return follows";
}
END
    for standard in 11 17 20; do
        expect 0 "$compiler" -std=c++$standard -Wall -Wextra -Wshadow -pedantic -Werror \
            -I"$SOURCE_DIR/include" -fsyntax-only whole.cc
    done
}

run_tests
