subdir('driver')

# The library is inside, so that the program can be copied to a host with a GPU.
cases_lib = static_library(
  'cuda-cases',
  files('failures.c', 'gpu.c', 'order.c', 'results.c'),
  objects: [
    harness_lib.extract_all_objects(recursive: true),
    conformance.extract_objects(conformance_sources),
  ],
  include_directories: model_include,
)
cases = executable('cases', link_whole: cases_lib, dependencies: [cmocka_dep, internal_dep])
on_stand_in = {'CUDA_STAND_IN': stand_in.full_path()}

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

suites = {}
foreach name, targets : {
  'conformance': [conformance],
  'groups': [test_groups, exercise_lib, faults_lib],
  'store': [store],
  'allocation': [test_allocation],
}
  objects = []
  foreach target : targets
    objects += target.extract_all_objects(recursive: false)
  endforeach
  suites += {
    name: executable(
      name,
      objects: objects,
      link_args: name == 'allocation' ? wrap_args : [],
      dependencies: on_device_dep,
    ),
  }
endforeach
modelled_conformance = executable(
  'modelled-conformance',
  objects: conformance.extract_all_objects(recursive: false),
  link_whole: verbs_model,
  dependencies: on_device_dep,
)
seeded = executable(
  'seeded',
  'seeded.c',
  objects: [
    conformance.extract_objects(conformance_sources),
    exercise_lib.extract_objects(exercise_sources),
  ],
  include_directories: model_include,
  dependencies: on_device_dep,
)

foreach link : ['shm', 'tcp']
  test('cuda-' + link, cases, args: link, env: on_stand_in, depends: stand_in, protocol: 'tap', suite: 'cuda', timeout: 600)
endforeach
