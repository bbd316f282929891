# The library's and the tests' own objects, with the model in place of libibverbs and librdmacm.
# Neither is linked, so a call that the model lacks is an error at once.
model_loader_dep = declare_dependency(link_args: '-Wl,--wrap=kvi_rdma_load_verbs,--wrap=kvi_rdma_load_cm')
modelled_deps = [
  model_loader_dep,
  cmocka_dep,
  dependency('threads'),
  dependency('hwloc'),
  dependency('libsodium'),
  dependency('jansson'),
  cc.find_library('m', required: false),
]
modelled_objects = [
  static_lib.extract_all_objects(recursive: true),
  harness_lib.extract_all_objects(recursive: true),
]
model_include = [private_include, include_directories('../harness')]

verbs_model = static_library(
  'verbs-model',
  files(
    'card.c',
    'completions.c',
    'devices.c',
    'endpoint.c',
    'events.c',
    'gauges.c',
    'layout.c',
    'library.c',
    'host.c',
    'machine.c',
    'memory.c',
    'path.c',
    'profile.c',
    'queue_pair.c',
    'transitions.c',
    'wire.c',
  ),
  include_directories: model_include,
)

foreach name, targets : {
  'conformance': [conformance],
  'groups': [test_groups, exercise_lib, faults_lib],
  'objects': [objects, traffic_lib, faults_lib],
  'store': [store],
}
  linked = modelled_objects
  foreach target : targets
    linked += target.extract_all_objects(recursive: true)
  endforeach
  modelled = executable(
    'modelled-' + name,
    objects: linked,
    link_whole: verbs_model,
    dependencies: modelled_deps,
  )
  test(
    name + '-model',
    modelled,
    args: 'rdma',
    protocol: 'tap',
    suite: ['model', 'slow'],
    timeout: 900,
  )
endforeach

pacing = executable(
  'pacing',
  files('reads.c', 'replies.c'),
  objects: [modelled_objects, conformance.extract_objects(conformance_sources)],
  include_directories: model_include,
  link_whole: verbs_model,
  dependencies: modelled_deps,
)
test('model-pacing', pacing, args: 'rdma', protocol: 'tap', suite: 'model', timeout: 600)

# An archive, so that planted-bugs.sh can link it with a changed file in place of the library's.
workload_lib = static_library(
  'model-workload',
  files('burst.c', 'cluster.c', 'fabrics.c', 'late_nic.c', 'mishaps.c', 'ports.c', 'scenario.c', 'shares.c'),
  files('squeeze.c', 'stores.c', 'workload.c'),
  objects: [
    verbs_model.extract_all_objects(recursive: true),
    harness_lib.extract_all_objects(recursive: true),
    conformance.extract_objects(conformance_sources),
    exercise_lib.extract_objects(exercise_sources),
    traffic_lib.extract_all_objects(recursive: false),
    upkeep_lib.extract_all_objects(recursive: false),
  ],
  include_directories: model_include,
)
workload = executable(
  'workload',
  objects: static_lib.extract_all_objects(recursive: true),
  link_whole: workload_lib,
  link_args: '-Wl,--wrap=kvi_link_accept,--wrap=kvi_memlock_limit',
  dependencies: modelled_deps,
)

# 70 seeds try every kind of fault once.
seed_count = get_option('b_sanitize') == 'none' ? '70' : '16'
test('model-mishaps', workload, args: 'rdma', protocol: 'tap', suite: 'model', timeout: 600)
foreach name, flags : {
  'model-seeds': [seed_count],
  'model-group-seeds': ['--groups', seed_count],
  'model-object-seeds': ['--objects', '12'],
}
  test(
    name,
    find_program('run-seeds'),
    args: ['--tap', '--workload', workload, flags],
    protocol: 'tap',
    suite: 'model',
    timeout: 900,
  )
endforeach

rounds_lib = static_library('model-rounds', objects: conformance.extract_objects('rounds.c'))
sanitize = get_option('b_sanitize') == 'none' ? [] : ['-fsanitize=' + get_option('b_sanitize')]
test(
  'model-planted-bugs',
  find_program('planted-bugs.sh'),
  env: {
    'SOURCE_DIR': meson.project_source_root(),
    'COMPILER': ' '.join(cc.cmd_array() + sanitize),
    'WORKLOAD_ARCHIVE': workload_lib.full_path(),
    'ROUNDS_ARCHIVE': rounds_lib.full_path(),
    'LIBRARY_ARCHIVE': static_lib.full_path(),
  },
  depends: [workload_lib, rounds_lib, static_lib],
  protocol: 'tap',
  suite: ['model', 'slow'],
  timeout: 900,
)
