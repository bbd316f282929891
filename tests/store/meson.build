store = executable(
  'store',
  files(
    '../sum/optimizers.c',
    'barriers.c',
    'checkpoints.c',
    'compression.c',
    'credit.c',
    'custom.c',
    'damage.c',
    'deadlocks.c',
    'dropping.c',
    'fixture.c',
    'forms.c',
    'handlers.c',
    'in_place.c',
    'increments.c',
    'jobs.c',
    'medley.c',
    'messages.c',
    'mirror.c',
    'one_order.c',
    'oversize.c',
    'random.c',
    'readers.c',
    'replies.c',
    'set_once.c',
    'slices.c',
    'staleness.c',
    'state.c',
    'table_model.c',
    'table_sequences.c',
    'tables.c',
    'tickets.c',
    'uneven.c',
    'updaters.c',
  ),
  c_args: '-DFIXTURES="@0@"'.format(meson.current_source_dir() / 'fixtures'),
  dependencies: conformance_dep,
)

foreach link : ['shm', 'tcp']
  test('store-' + link, store, args: link, protocol: 'tap', suite: twins[link], timeout: 900)
endforeach

test(
  'store-rdma',
  guest_runner,
  args: ['--timeout', '1500', store, 'rdma'],
  protocol: 'tap',
  suite: 'rdma',
  priority: 1,
  timeout: 1800,
)
