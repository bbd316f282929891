# The tests call only the public API. From lib/ they take just the headers of sizes and types.
conformance_sources = files('../sum/reference.c', 'device.c', 'model.c', 'sequence.c', 'support.c')
conformance_dep = declare_dependency(
  sources: conformance_sources,
  include_directories: private_include,
  dependencies: [harness_dep, dependency('libibverbs'), cc.find_library('m', required: false)],
)

conformance = executable(
  'conformance',
  files(
    'aftermath.c',
    'arguments.c',
    'flow.c',
    'keys.c',
    'leaving.c',
    'memory.c',
    'nodes.c',
    'ordering.c',
    'random.c',
    'redeclaring.c',
    'requests.c',
    'rounds.c',
    'signals.c',
    'sizes.c',
    'sums.c',
    'waiting.c',
  ),
  dependencies: conformance_dep,
)
huge_values = executable('huge-values', 'huge.c', dependencies: conformance_dep)

foreach link : ['shm', 'tcp']
  test('conformance-' + link, conformance, args: link, protocol: 'tap', timeout: 900)
  test(
    'huge-values-' + link,
    huge_values,
    args: link,
    protocol: 'tap',
    suite: 'slow',
    is_parallel: false,
    timeout: 1500,
  )
endforeach

test(
  'conformance-rdma',
  guest_runner,
  args: ['--timeout', '1500', conformance, 'rdma'],
  protocol: 'tap',
  suite: 'rdma',
  priority: 1,
  timeout: 1800,
)
