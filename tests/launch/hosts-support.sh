# shellcheck shell=bash
# For the scripts that launch on the test hosts. They source it with their own arguments.
# shellcheck source=tests/launch/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"
# shellcheck source=tests/launch/test-hosts.sh
source "$launch_dir/test-hosts.sh"
enter_test_hosts "$@"

use_hosts() {
    printf '%s\n' "$@" >hosts
    placement=(-H "$PWD/hosts")
}

# bytes_sent_to HOST
bytes_sent_to() {
    awk -v name="$1:" '$1 == name { print $10 }' /proc/net/dev
}
