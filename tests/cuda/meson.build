subdir('driver')

# For the conformance suite's look at the RDMA device.
verbs_dep = dependency('libibverbs')

# The library is inside, so that the program can be copied to a host with a GPU.
cases_lib = static_library(
  'cuda-cases',
  files('failures.c', 'gpu.c', 'objects.c', 'order.c', 'results.c'),
  objects: [
    harness_lib.extract_all_objects(recursive: true),
    conformance.extract_objects(conformance_sources),
  ],
  include_directories: model_include,
)
cases = executable('cases', link_whole: cases_lib, dependencies: [cmocka_dep, internal_dep, verbs_dep])

# Other suites with their buffers on the device. Short parts make their small ops overlap too.
on_device_lib = static_library(
  'on-device',
  files(
    'on_device.c',
    '../../lib/collective/device.c',
    '../../lib/device/copier.c',
    '../../lib/device/stage.c',
    '../../lib/engine/engine.c',
    '../../lib/worker/device.c',
  ),
  objects: harness_lib.extract_all_objects(recursive: true),
  c_args: ['-DCOPY_PART_BYTES=32768UL', '-DDELIVERY_STEP=32768UL'],
  include_directories: model_include,
)
on_device_dep = declare_dependency(
  link_whole: on_device_lib,
  link_with: stand_in,
  link_args: [
    '-Wl,--wrap=kvi_submit,--wrap=kvi_submit_and_wait,--wrap=kvi_queue_submit',
    '-Wl,--wrap=kvi_worker_issue,--wrap=test_register',
  ],
  dependencies: [cmocka_dep, internal_dep],
)

seeded_lib = static_library(
  'cuda-seeded',
  'seeded.c',
  objects: exercise_lib.extract_objects(exercise_sources),
  include_directories: model_include,
)
moved = {}
foreach name, targets : {
  'allocation': [test_allocation],
  'conformance': [conformance, seeded_lib],
  'groups': [test_groups, exercise_lib, faults_lib],
  'modelled-conformance': [conformance, seeded_lib, verbs_model],
  'store': [store],
}
  objects = []
  foreach target : targets
    objects += target.extract_all_objects(recursive: true)
  endforeach
  program = executable(
    name,
    objects: objects,
    link_args: name == 'allocation' ? wrap_args : [],
    dependencies: [on_device_dep, name == 'modelled-conformance' ? model_loader_dep : verbs_dep],
    build_by_default: name != 'store',
  )
  moved += {name: program}
endforeach

# A short form. docs/internals/testing.md has the long one.
foreach name, run : {
  'cases-shm': [[], ['1', '1', cases, 'shm']],
  'cases-tcp': [['twins'], ['2', '2', cases, 'tcp']],
  'conformance-shm': [['slow'], ['1', '1', moved['conformance'], 'shm']],
  'seeds-shm': [[], ['2', '5', moved['conformance'], 'shm', 'seeded']],
  'seeds-tcp': [['twins'], ['6', '9', moved['conformance'], 'tcp', 'seeded']],
  'seeds-model': [['twins'], ['10', '13', moved['modelled-conformance'], 'rdma', 'seeded']],
  'hosts': [['twins'], ['2', '2', moved['groups'], 'shm', 'cross_hosts']],
  'allocation': [['twins'], ['1', '1', moved['allocation'], 'shm', 'steady']],
}
  test(
    'cuda-' + name,
    find_program('run-seeds'),
    args: run[1],
    depends: stand_in,
    protocol: 'tap',
    suite: ['cuda'] + run[0],
    timeout: 900,
  )
endforeach

test(
  'cuda-rdma',
  guest_runner,
  args: ['--timeout', '1000', files('guest.sh'), meson.current_build_dir()],
  depends: [cases, moved['conformance']],
  protocol: 'tap',
  suite: ['cuda', 'rdma'],
  priority: 1,
  timeout: 1200,
)
test(
  'cuda-declarations',
  find_program('declarations.sh'),
  env: {'SOURCE_DIR': meson.project_source_root()},
  protocol: 'tap',
  suite: ['cuda', 'twins'],
  timeout: 300,
)
test(
  'cuda-planted-bugs',
  find_program('planted-bugs.sh'),
  env: {
    'SOURCE_DIR': meson.project_source_root(),
    'COMPILER': ' '.join(cc.cmd_array() + sanitize),
    'CASES_ARCHIVE': cases_lib.full_path(),
    'LIBRARY_ARCHIVE': static_lib.full_path(),
    'CUDA_STAND_IN': stand_in.full_path(),
  },
  depends: [cases_lib, static_lib, stand_in],
  protocol: 'tap',
  suite: ['cuda', 'slow'],
  timeout: 900,
)
