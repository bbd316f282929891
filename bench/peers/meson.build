peers_dir = get_option('datadir') / 'kvlane' / 'peers'

install_data('compare', install_dir: peers_dir, install_mode: 'rwxr-xr-x')
install_data(
  files('children.py', 'comparison.py', 'race.py', 'table.py', 'targets.py'),
  files('guest.py', 'loopback.py', 'memory.py', 'mooncake.py', 'mpi.py'),
  files('mooncake_client.py', 'mooncake_store.py', 'objects.py'),
  files('ours.py', 'rdma.py', 'redis_client.c', 'redis_store.py'),
  files('training.py', 'allreduce.c', 'pushpull.c', 'timing.h', 'writes.c'),
  install_dir: peers_dir,
)
install_data(
  files('../training/mxnet_step.py', '../training/torch_allreduce.py', '../training/torch_step.py'),
  files('../training/torch_bags.py'),
  files('../../examples/mnist_data.py', '../../examples/mnist_networks.py'),
  install_dir: get_option('datadir') / 'kvlane' / 'training',
)

# compare builds its own, wherever it runs. These are for the compiler's warnings and the linter.
executable('writes', 'writes.c', dependencies: dependency('threads'))
executable('redis-client', 'redis_client.c')
open_mpi = dependency('ompi-c', required: false, include_type: 'system')
if open_mpi.found()
  executable('mpi-allreduce', 'allreduce.c', dependencies: open_mpi)
endif
plain_pushpull = executable('pushpull', 'pushpull.c', dependencies: kvlane_dep)
