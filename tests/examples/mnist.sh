#!/bin/bash
# The example on tiny generated data. Usage: mnist.sh KVLANE MNIST
set -u
# shellcheck source=tests/examples/mnist-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/mnist-support.sh"

readonly images=train-images-idx3-ubyte labels=train-labels-idx1-ubyte

# overwrite FILE OFFSET ESCAPED_BYTES
overwrite() {
    printf '%b' "$3" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
}

# global_step_is FOLDER STEPS
global_step_is() {
    expect 0 "$kvlane" export "$1" steps.safetensors
    python3 - "$2" <<'END' || fail "the global step isn't $2"
import json, struct, sys

with open("steps.safetensors", "rb") as file:
    header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
    (step,) = struct.unpack_from("<q", file.read(), header["global_step"]["data_offsets"][0])
assert step == int(sys.argv[1]), step
assert header["__metadata__"]["hidden.weight:step"] == sys.argv[1], header
END
}

# rejects_data EXTENDED_REGEX: tries the folder `bad`, and then makes it sound again.
rejects_data() {
    expect 1 "$mnist" --data bad --save run
    has err "$1"
    is_empty out
    [[ ! -e run ]] || fail 'it saved a checkpoint'
    rm -r bad
    cp -r digits bad
}

# rejects_model FILE EXTENDED_REGEX
rejects_model() {
    expect 1 "$mnist" --data digits --predict "$1"
    has err "$1: $2"
    is_empty out
}

test_it_learns_alone() {
    make_digits digits
    expect 0 "$mnist" --data digits --epochs 2
    reaches 0.95 2
    has err '^epoch 2 100%  global step 22  loss [0-9.]+$'
}

test_sync_gives_the_same_bits_on_each_transport_and_server_count() {
    local job
    make_digits digits 28
    train shm 1 --epochs 3 --save reference
    reaches 0.95 3
    global_step_is reference 12
    for job in shm-3 tcp-1 tcp-3 shm-0; do
        train "${job%-*}" "${job#*-}" --epochs 3 --save "$job"
        same_checkpoints reference "$job"
    done
}

test_sync_gives_the_same_bits_after_resumes_on_other_servers() {
    make_digits digits 28
    train shm 1 --epochs 4 --save reference
    train tcp 3 --epochs 1 --save resumed
    train shm 2 --epochs 2 --resume resumed --save resumed
    train tcp 1 --epochs 4 --resume resumed --save resumed
    reaches 0.95 2
    same_checkpoints reference resumed
}

test_async_learns_and_counts_every_push_across_a_resume() {
    make_digits digits
    train shm 2 --async --epochs 2 --save run
    global_step_is run 24
    train tcp 1 --async --epochs 5 --resume run --save run
    reaches 0.95 3
    global_step_is run 60
}

test_a_resume_with_nothing_to_do_says_so() {
    make_digits digits
    expect 0 "$mnist" --data digits --epochs 2 --save run
    expect 0 "$mnist" --data digits --epochs 2 --resume run
    has err 'run is already at epoch 2'
    is_empty out
}

test_a_resume_with_no_checkpoint_starts_afresh() {
    make_digits digits
    expect 0 "$mnist" --data digits --epochs 2 --save reference
    expect 0 "$mnist" --data digits --epochs 2 --resume run --save run
    has err 'run has no checkpoint; starting afresh'
    same_checkpoints reference run
}

test_a_resume_needs_a_checkpoint_that_fits() {
    make_digits digits
    make_digits smaller 5
    expect 0 "$mnist" --data smaller --epochs 1 --save run
    expect 1 "$mnist" --data digits --resume run
    has err 'hidden\.weight'
    is_empty out
}

# So few pixels keep the accuracy below 1, where it tells models apart.
test_an_exported_model_predicts_as_it_did_in_training() {
    local trained
    make_digits digits 4
    train shm 2 --epochs 3 --save run
    trained=$(tail -n 1 out)
    lacks out '1\.0000'
    rm digits/train-*
    expect 0 "$kvlane" export run whole
    expect 0 "$kvlane" export --values-only run values
    expect 0 "$mnist" --data digits --predict whole
    has_lines out "${trained#*] }"
    expect 0 "$mnist" --data digits --predict values
    has_lines out "${trained#*] }"
}

test_gzipped_data_gives_the_same_bits() {
    make_digits digits
    expect 0 "$mnist" --data digits --epochs 1 --save plain
    gzip digits/*
    expect 0 "$mnist" --data digits --epochs 1 --save gzipped
    same_checkpoints plain gzipped
}

test_bad_data_is_named() {
    make_digits digits
    make_digits smaller 5
    cp -r digits bad

    rm "bad/$labels"
    rejects_data "bad/$labels: no such file"
    cp "bad/$labels" "bad/$images"
    rejects_data "bad/$images: the magic number is 0x00000801, not 0x00000803"
    truncate -s 10 "bad/$images"
    rejects_data "bad/$images: truncated in its header"
    truncate -s -1 "bad/$images"
    rejects_data "bad/$images: truncated after 69999 of 70000 bytes"
    echo >>"bad/$labels"
    rejects_data "bad/$labels: longer than its header says"
    overwrite "bad/$images" 4 '\0\0\0\0'
    rejects_data "bad/$images: its header describes no data"
    overwrite "bad/$images" 8 '\xff\xff\xff\xff\xff\xff\xff\xff'
    rejects_data "bad/$images: its header describes 2 GiB or more"
    cp bad/t10k-labels-idx1-ubyte "bad/$labels"
    rejects_data "bad/$labels: 150 labels for the 700 images of bad/$images"
    overwrite "bad/$labels" 707 '\x0a'
    rejects_data "bad/$labels: label 699 is 10"
    cp "smaller/$images" bad
    rejects_data "bad/$images: its images have 25 pixels, not 100"
}

test_a_damaged_gzip_file_is_named() {
    make_digits digits
    gzip digits/*
    cp -r digits bad

    truncate -s 5000 "bad/$images.gz"
    rejects_data "bad/$images.gz: unexpected end of file"
    overwrite "bad/$images.gz" $(($(stat -c %s "bad/$images.gz") - 8)) 'junk'
    rejects_data "bad/$images.gz: incorrect data check"
}

test_a_bad_model_is_named() {
    make_digits digits
    make_digits smaller 5
    expect 0 "$mnist" --data digits --epochs 1 --save run
    expect 0 "$kvlane" export --values-only run model
    expect 0 "$mnist" --data smaller --epochs 1 --save smaller-run
    expect 0 "$kvlane" export smaller-run smaller-model

    rejects_model missing 'No such file'
    rejects_model "digits/$images" 'not a safetensors file'
    rejects_model smaller-model 'hidden.weight is 25600 bytes of F32, but .* need 102400'
    head -c 20 model >bad
    rejects_model bad 'truncated in its header'
    head -c 20000 model >bad
    rejects_model bad 'truncated in hidden.weight'
    cp model bad
    overwrite bad 8 '?'
    rejects_model bad "its header isn't JSON"
    sed 's/"output\.bias"/"output.base"/' model >bad
    rejects_model bad 'no array named output.bias'
    sed 's/"F32"/"I32"/g' model >bad
    rejects_model bad 'hidden.weight is 102400 bytes of I32'
}

test_bad_flags() {
    refuses "--epochs is '0'" "$mnist" --epochs 0
    refuses "--epochs is '3x'" "$mnist" --epochs 3x
    refuses "unexpected argument 'digits'" "$mnist" digits
    refuses '^Usage: mnist' "$mnist" --fast
    refuses "--predict doesn't train" "$mnist" --predict model --save run
}

run_tests
