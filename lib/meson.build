lib_dependencies = [
  dependency('threads'),
  dependency('hwloc', version: '>= 2.5'),
  dependency('libibverbs'),
  dependency('librdmacm'),
  dependency('libsodium'),
  dependency('jansson'),
  cc.find_library('m', required: false),
]

subdir('sum')
subdir('checkpoint')

lib_sources = files(
  'base/error.c',
  'base/file.c',
  'base/fork.c',
  'base/heap.c',
  'base/log.c',
  'base/option_table.c',
  'base/options.c',
  'base/parse.c',
  'base/rule.c',
  'base/slab.c',
  'base/text.c',
  'base/thread.c',
  'mem/arena.c',
  'mem/placement.c',
  'mem/region.c',
  'wire/control.c',
  'wire/letter.c',
  'wire/record.c',
  'wire/spec.c',
  'net/address.c',
  'net/auth.c',
  'net/channel.c',
  'net/gate.c',
  'net/socket.c',
  'link/hub.c',
  'link/link.c',
  'link/ring.c',
  'link/setup.c',
  'link/stream.c',
  'link/rdma/connect.c',
  'link/rdma/devices.c',
  'link/rdma/domain.c',
  'link/rdma/queue.c',
  'link/shm/shm.c',
  'link/tcp/tcp.c',
  'cluster/assembly.c',
  'cluster/barrier.c',
  'cluster/directory.c',
  'cluster/identity.c',
  'cluster/join.c',
  'cluster/listen.c',
  'cluster/member.c',
  'cluster/relay.c',
  'cluster/rendezvous.c',
  'cluster/scheduler.c',
  'message/incoming.c',
  'message/mail.c',
  'message/outgoing.c',
  'message/relay.c',
  'store/planes.c',
  'store/round.c',
  'store/snapshot.c',
  'store/table.c',
  'store/tensor.c',
  'store/updaters.c',
  'server/chunk.c',
  'server/lane.c',
  'server/parcel.c',
  'server/peer.c',
  'server/pool.c',
  'server/server.c',
  'server/service.c',
  'server/stripe.c',
  'server/task.c',
  'worker/buffer.c',
  'worker/checkpoint.c',
  'worker/courier.c',
  'worker/key.c',
  'worker/op.c',
  'worker/piece.c',
  'worker/plan.c',
  'worker/progress.c',
  'worker/queue.c',
  'worker/submit.c',
  'worker/worker.c',
  'api.c',
  'api_job.c',
  'node.c',
)

static_lib = static_library(
  'kvlane',
  lib_sources,
  sum_sources,
  checkpoint_sources,
  include_directories: private_include,
  dependencies: lib_dependencies,
  link_whole: sum_variants,
  gnu_symbol_visibility: 'hidden',
  pic: true,
  install: true,
)

symbol_map = files('kvlane.map')
shared_lib = shared_library(
  'kvlane',
  dependencies: lib_dependencies,
  link_whole: static_lib,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'kvlane.map',
  link_depends: symbol_map,
  version: meson.project_version(),
  soversion: '0',
  install: true,
)

install_headers('../include/kvlane.h')

kvlane_dep = declare_dependency(link_with: shared_lib, include_directories: public_include)
meson.override_dependency('kvlane', kvlane_dep)

# The commands and the unit tests also use the internal (kvi_) functions.
internal_dep = declare_dependency(
  link_with: static_lib,
  include_directories: private_include,
  dependencies: lib_dependencies,
)

import('pkgconfig').generate(
  shared_lib,
  description: 'Moves and sums tensors between training processes',
  libraries: '${search_flag}',
  libraries_private: lib_dependencies,
  extra_cflags: '-I${headerdir}',
  variables: ['headerdir=${includedir}', 'search_flag=-L${libdir}'],
  # A program built against the build directory also finds the library there when it runs.
  uninstalled_variables: [
    'headerdir=${srcdir}/include',
    'search_flag=-Wl,-rpath,${prefix}/lib',
  ],
)
