# shellcheck shell=bash
# For the scripts whose first arguments are KVLANE and MNIST.
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=tests/tools/tap.sh
source "$here/../tools/tap.sh"
kvlane=$(realpath "$1") mnist=$(realpath "$2")

# make_digits FOLDER [SIDE]
make_digits() {
    expect 0 "$here/make-digits" "$@"
}

# train TRANSPORT SERVERS FLAG...: three workers, on the data in `digits`.
train() {
    expect 0 "$kvlane" run -n 3 -s "$2" --transport "$1" "$mnist" --data digits "${@:3}"
}

# same_checkpoints FOLDER FOLDER: leaves each exported as FOLDER.safetensors.
same_checkpoints() {
    expect 0 "$kvlane" export "$1" "$1.safetensors"
    expect 0 "$kvlane" export "$2" "$2.safetensors"
    cmp "$1.safetensors" "$2.safetensors" || fail "$1 and $2 differ"
}

# reaches ACCURACY EPOCHS: `out` has a line for each epoch and no other, and the last is that good.
reaches() {
    ! grep -vE '^(\[worker 0\] )?accuracy [01]\.[0-9]{4}$' out || fail 'out has other lines'
    awk -v least="$1" -v epochs="$2" '{ last = $NF } END { exit NR != epochs || last < least }' out ||
        fail "not $2 epochs that end at $1 or more"
}
