lib_sources += files(
  'chunk.c',
  'lane.c',
  'parcel.c',
  'peer.c',
  'pool.c',
  'report.c',
  'seat.c',
  'server.c',
  'service.c',
  'stripe.c',
  'survey.c',
  'task.c',
)
