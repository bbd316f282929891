lib_sources += files(
  'hub.c',
  'link.c',
  'ring.c',
  'setup.c',
  'stream.c',
  'rdma/address.c',
  'rdma/connect.c',
  'rdma/devices.c',
  'rdma/domain.c',
  'rdma/queue.c',
  'shm/shm.c',
  'tcp/tcp.c',
)
